"""Reads FlatBuffers tables in place. The `flatbuffers` library checks no bounds, and these files are untrusted."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.errors import ModelError

Bytes = mmap.mmap | bytes


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report an offset, index or string that makes no sense as damage to the file."""
    try:
        yield
    except (struct.error, LookupError, ValueError, OverflowError) as error:
        raise ModelError(f"{path} is damaged: its tables do not parse. Download or export it again.") from error


def _unpack(code: str, data: Bytes, at: int) -> tuple:
    if at < 0:  # struct would count from the end
        raise IndexError(at)
    return struct.unpack_from("<" + code, data, at)


class Table:
    """One table. A field is named by its slot: its place in the schema, where a union takes two."""

    __slots__ = ("_data", "_at", "_slots")

    def __init__(self, data: Bytes, reference: int) -> None:
        """`reference` is where the offset to this table is stored: 0 for a file's root."""
        self._data = data
        self._at = reference + _unpack("I", data, reference)[0]
        vtable = self._at - _unpack("i", data, self._at)[0]
        count = min(max(_unpack("H", data, vtable)[0] // 2 - 2, 0), 16)
        self._slots = _unpack(f"{count}H", data, vtable + 4)

    def _field(self, slot: int) -> int | None:
        return self._at + self._slots[slot] if slot < len(self._slots) and self._slots[slot] else None

    def scalar(self, slot: int, code: str) -> int:
        at = self._field(slot)
        return 0 if at is None else _unpack(code, self._data, at)[0]

    def optional(self, slot: int) -> "Table | None":
        at = self._field(slot)
        return None if at is None else Table(self._data, at)

    def table(self, slot: int) -> "Table":
        table = self.optional(slot)
        if table is None:
            raise KeyError(slot)
        return table

    def span(self, slot: int, item_size: int = 1) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        at = self._field(slot)
        if at is None:
            return 0, 0
        at += _unpack("I", self._data, at)[0]
        (count,) = _unpack("I", self._data, at)
        if at + 4 + count * item_size > len(self._data):
            raise IndexError(count)
        return at + 4, count

    def scalars(self, slot: int, code: str) -> tuple:
        at, count = self.span(slot, struct.calcsize("<" + code))
        return _unpack(f"{count}{code}", self._data, at)

    def string(self, slot: int) -> str:
        at, count = self.span(slot)
        return self._data[at : at + count].decode()

    def tables(self, slot: int) -> "Tables":
        return Tables(self._data, *self.span(slot, 4))


class Tables:
    """A vector of tables, each read when asked for."""

    def __init__(self, data: Bytes, at: int, count: int) -> None:
        self._data, self._at, self._count = data, at, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Table:
        if not 0 <= index < self._count:
            raise IndexError(index)
        return Table(self._data, self._at + 4 * index)

    def __iter__(self) -> Iterator[Table]:
        return (self[index] for index in range(self._count))
