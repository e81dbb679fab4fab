"""Reads the settings from flags and variables."""

import argparse
import os
from collections.abc import Mapping, Sequence
from typing import get_origin

from pydantic import ValidationError

from router.errors import UsageError
from router.settings.model import Settings

_ENGINE_FLAGS = ("prefill", "decode", "engine")


def load_settings(argv: Sequence[str], environ: Mapping[str, str] = os.environ, *, command: str = "serve") -> Settings:
    parser = argparse.ArgumentParser(f"pd-router {command}", argument_default=argparse.SUPPRESS, allow_abbrev=False)
    values: dict[str, object] = {}
    for name, field in Settings.model_fields.items():
        flag, is_list = "--" + name.replace("_", "-"), get_origin(field.annotation) is list
        if is_list:
            action = "append" if name in _ENGINE_FLAGS else "extend"
            parser.add_argument(flag, nargs="+", action=action, help=field.description)
        else:
            parser.add_argument(flag, help=field.description)
        if text := environ.get(f"PD_ROUTER_{name.upper()}"):
            values[name] = text.split(",") if is_list else text
    for name, value in vars(parser.parse_args(argv)).items():
        values[name] = [" ".join(words) for words in value] if name in _ENGINE_FLAGS else value
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from None
