"""The flags that describe an app."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

_Command = Callable[..., Any]


def _release(text: str) -> Any:
    from runner.device.releases import parse_release

    return parse_release(text)


def target_option(command: _Command) -> _Command:
    summary = "The app's ExecuTorch release, from 1.0 to 1.5."
    return click.option("--target", type=_release, metavar="VERSION", help=summary)(command)


def device_options(command: _Command) -> _Command:
    summary = "The tokenizer that the app loads, or its folder.  [default: device/tokenizer.json, or the model's own]"
    tokenizer = click.option("--device-tokenizer", type=click.Path(exists=True, path_type=Path), help=summary)
    return tokenizer(target_option(command))
