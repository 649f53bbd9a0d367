"""A job's output. Results are added in the order of the input, so the file itself says where to go on."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from runner.api.bodies import Json
from runner.batch.lines import InputLine
from runner.errors import InputError, RunnerError

_START = b'{"id": "batch_req_'  # of every result
_MAX_RESULT_BYTES = 256 << 20


class ResultFile:
    def __init__(self, file: BinaryIO, name: str, can_resume: bool) -> None:
        self._file, self._name, self._can_resume = file, name, can_resume

    def resume(self, lines: Iterator[InputLine], settings: str) -> Iterator[Json]:
        """The results of an earlier run. Their lines are taken from `lines`, and half a result is cut off."""
        if not self._can_resume:
            return
        self._file.seek(0)
        numbers = count(1)
        while start := self._file.read(len(_START)):
            if not _START.startswith(start) and start.strip(b"\0"):  # a power cut can leave zeros
                raise InputError(f"{self._name} exists and does not hold a job's results. Choose another name.")
            data = start + self._file.readline(_MAX_RESULT_BYTES)
            if len(data) > _MAX_RESULT_BYTES:
                raise InputError(
                    f"{self._name} has a line larger than {_MAX_RESULT_BYTES >> 20} MB, which is the limit for going "
                    "on with a job. Choose another name."
                )
            if not data.endswith(b"\n"):
                self._file.truncate(self._file.tell() - len(data))
                return
            yield self._checked(data, next(numbers), next(lines, None), settings)

    def add(self, result: Json) -> None:
        try:
            self._file.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise RunnerError(
                f"{self._name} cannot be written: {error.strerror}. Make room, and run the same command to go on."
            ) from None

    def _checked(self, data: bytes, number: int, line: InputLine | None, settings: str) -> Json:
        try:
            result = _parse_result(data)
        except (ValueError, RecursionError):
            raise InputError(
                f"{self._name} is damaged on line {number:,}. Delete that line and all after it, and run this again."
            ) from None
        if line and result["id"] == line.result_id(settings):
            return result
        where = f"from line {line.number:,} on" if line else "past the input's end"
        raise InputError(
            f"{self._name} holds results for another input, model or flags ({where}). "
            "Choose another name, or delete it to start again."
        )


def _parse_result(data: bytes) -> Json:
    match result := json.loads(data):
        case {"id": str(), "response": {}, "error": None} | {"id": str(), "error": {"message": str()}}:
            return result
    raise ValueError("neither a response nor an error")


@contextmanager
def open_results(path: Path) -> Iterator[ResultFile]:
    """No other job can write to the file meanwhile. A device or a pipe is only written to."""
    can_resume = path.is_file() or not path.exists()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file: BinaryIO = path.open("a+b") if can_resume else path.open("wb")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another place.") from None
    try:
        if can_resume:
            _lock(file, path)
        yield ResultFile(file, str(path), can_resume)
        if can_resume:
            os.fsync(file.fileno())
    finally:
        with suppress(OSError):  # each result was flushed, or its failure reported
            file.close()


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another job is writing {path}. Wait for it to end, or choose another name.") from None
    except OSError:  # some network file systems have no locks
        pass
