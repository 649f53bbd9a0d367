"""What a command reads: its arguments, stdin, and the files that they name."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TextIO, TypeVar

from runner.cli.output import notify
from runner.errors import InputError
from runner.files import as_lines, decode, parse_object, read_bytes, read_stream

_NOTICE_AFTER_SECONDS = 2.0
_Item = TypeVar("_Item")


def argument_text(text: str, name: str = "The prompt") -> str:
    """An argument as the UTF-8 that was typed, even under a locale in which Python could not decode it."""
    return decode(text.encode(errors="surrogateescape"), name, "utf-8")


def piped_text(name: str) -> str:
    """All of stdin. Under ssh or a service it may be open with nothing to come, so a long wait is explained."""
    notice = "Waiting for the input on stdin to end. If none is meant to come, run this with </dev/null."
    timer = threading.Timer(_NOTICE_AFTER_SECONDS, notify, [notice])
    timer.start()
    try:
        return read_stream(sys.stdin.buffer, name)
    finally:
        timer.cancel()


def json_file(path: str) -> dict[str, Any]:
    """The JSON object in a file or a pipe that a flag names."""
    return parse_object(read_bytes(path), path, InputError)


class LineSource:
    """The file of lines that a command works through, or stdin for "-". It may not be the command's `output`."""

    def __init__(self, path: str, output: str) -> None:
        self.name = "The piped input" if path == "-" else path
        try:
            if path != "-" and os.path.isfile(output) and os.path.samefile(path, output):
                raise InputError(f"{output} is the input too. Choose another name for the output.")
            self._file = as_lines(sys.stdin.buffer if path == "-" else open(path, "rb"))  # noqa: SIM115
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None

    def read(self, parse: Callable[[TextIO, str], Iterator[_Item]], wanted: str) -> tuple[Iterator[_Item], int | None]:
        """What `parse` makes of the lines and, unless they are piped, how many there are. Each should be `wanted`.

        Counting them finds a bad one before any work is done.
        """
        total = None
        if self._file.seekable():
            start = self._file.tell()
            total = sum(1 for _ in parse(self._file, self.name))
            self._file.seek(start)
        items = parse(self._file, self.name)
        if (first := next(items, None)) is None:
            raise InputError(f"{self.name} is empty. Give {wanted}.")
        return chain([first], items), total

    def close(self) -> None:
        self._file.close()
