"""Text that comes from arguments and from the user's files."""

import json
from typing import Any, BinaryIO

from runner.errors import InputError

MAX_FILE_BYTES = 64 << 20


def argument_text(text: str, name: str = "The prompt") -> str:
    """An argument as the UTF-8 that was typed, even under a locale in which Python could not decode it."""
    return _decoded(text.encode(errors="surrogateescape"), name, "utf-8")


def read_text(path: str) -> str:
    """A UTF-8 file or pipe, less any byte-order mark. Its line ends stay as they are."""
    try:
        with open(path, "rb") as file:
            return read_stream(file, path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def read_stream(file: BinaryIO, name: str) -> str:
    data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MB, which is the limit. Shorten it.")
    return _decoded(data, name, "utf-8-sig")


def read_json(path: str) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct it.") from error


def _decoded(data: bytes, name: str, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text (see byte {error.start:,}). Convert it to UTF-8.") from error
