"""Outside programs that some tests need."""

import os
import shutil

import pytest


def require(program):
    """The program's path. A missing one skips the test, or fails it when CI=true."""
    path = shutil.which(program, path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} is not installed")
    return path
