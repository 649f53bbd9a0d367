"""The outside of a .pte or .ptd file: its magic, its header, and the segments that follow the flatbuffer."""

import mmap
import struct
from pathlib import Path
from typing import NamedTuple

from runner.errors import ModelError
from runner.program.flatbuffer import Table, parsing

_KINDS = {b"ET12": "an ExecuTorch program (.pte)", b"FT01": "an ExecuTorch data file (.ptd)"}


class Container(NamedTuple):
    """A mapped file whose every segment is known to lie inside it."""

    path: Path
    data: mmap.mmap
    root: Table
    segments: list[tuple[int, int]]  # offset in the file, size


def open_program(path: Path) -> Container:
    data = _map(path, b"ET12")
    with parsing(path):
        # A program with no segments may have no extended header.
        size, base = struct.unpack_from("<QQ", data, 16) if data[8:12] == b"eh00" else (0, 0)
        _require(path, data, size)
        return _with_segments(path, data, base, slot=4)


def open_data_file(path: Path) -> Container:
    data = _map(path, b"FT01")
    with parsing(path):
        offset, size, base = struct.unpack_from("<QQQ", data, 16)
        _require(path, data, offset + size)
        return _with_segments(path, data, base, slot=1)


def _map(path: Path, magic: bytes) -> mmap.mmap:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ModelError(f"{path} {problem}. Give the path of {_KINDS[magic]}.")
    try:
        with path.open("rb") as file:
            head = file.read(512)
            if head[4:8] != magic or len(head) < 48:
                raise ModelError(f"{path} {_what_instead(head, magic)}")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.") from error


def _what_instead(head: bytes, magic: bytes) -> str:
    from tokenizer.files import describe_foreign

    if len(head) < 8 or head[4:8] == magic:
        return f"is {'incomplete' if head else 'empty, so incomplete'}. Download or export it again."
    found = _KINDS.get(head[4:8]) or describe_foreign(head)
    if found is None and head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        found = "JSON, perhaps a tokenizer"
    what = f"is {found}, not" if found else "is not"
    return f"{what} {_KINDS[magic]}. Check the path, fetch the real file, or make one with `llama-main export`."


def _require(path: Path, data: mmap.mmap, size: int) -> None:
    if size > len(data):
        raise ModelError(
            f"{path} is incomplete: it has {len(data):,} bytes and needs at least {size:,}. "
            "Download or export it again."
        )


def _with_segments(path: Path, data: mmap.mmap, base: int, slot: int) -> Container:
    root = Table(data, 0)
    segments = [(base + segment.scalar(0, "Q"), segment.scalar(1, "Q")) for segment in root.tables(slot)]
    _require(path, data, max((offset + size for offset, size in segments if size), default=0))
    return Container(path, data, root, segments)
