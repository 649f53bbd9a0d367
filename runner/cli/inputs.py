"""Text and JSON that come from the command line."""

import sys
import threading
from typing import Any

from runner.cli.output import notify
from runner.errors import InputError
from runner.files import decode, parse_object, read_bytes, read_stream

_PATIENCE_SECONDS = 2.0


def argument_text(text: str, name: str = "The prompt") -> str:
    """An argument as the UTF-8 that was typed, even under a locale in which Python could not decode it."""
    return decode(text.encode(errors="surrogateescape"), name, "utf-8")


def piped_text(name: str) -> str:
    """All of stdin. Under ssh or a service it may be open with nothing to come, so a long wait is explained."""
    notice = "Waiting for the input on stdin to end. If none is meant to come, run this with </dev/null."
    timer = threading.Timer(_PATIENCE_SECONDS, notify, [notice])
    timer.start()
    try:
        return read_stream(sys.stdin.buffer, name)
    finally:
        timer.cancel()


def json_file(path: str) -> dict[str, Any]:
    """The JSON object in a file or a pipe that a flag names."""
    return parse_object(read_bytes(path), path, InputError)
