"""Text and JSON that come from the command line."""

from typing import Any

from runner.errors import InputError
from runner.files import decode, parse_object, read_bytes


def argument_text(text: str, name: str = "The prompt") -> str:
    """An argument as the UTF-8 that was typed, even under a locale in which Python could not decode it."""
    return decode(text.encode(errors="surrogateescape"), name, "utf-8")


def json_file(path: str) -> dict[str, Any]:
    """The JSON object in a file or a pipe that a flag names."""
    return parse_object(read_bytes(path), path, InputError)
