"""Runs a harness under atheris. A harness imports the router inside `check`, so that the imports are instrumented."""

import sys
import tempfile
from pathlib import Path


def fuzz(check, seeds):
    import atheris

    with atheris.instrument_imports(include=["router"]):
        check(seeds[0])
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()
