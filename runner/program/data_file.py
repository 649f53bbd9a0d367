"""A .ptd file: weights kept outside the program, by key. Slots follow the wheel's flat_tensor.fbs."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from runner.program.container import open_data_file
from runner.program.flatbuffer import Table, parsing

_ALIGNMENT = 128


def data_keys(path: Path) -> set[str]:
    """The keys in a data file. Raises ModelError unless the file is whole."""
    container = open_data_file(path)
    with parsing(path):
        return {entry.string(0) for entry in container.root.tables(2)}


def merge_data_files(paths: Sequence[Path], out: BinaryIO) -> None:
    """Write one data file with the entries of several, for a loader that takes only one."""
    containers = [open_data_file(path) for path in paths]
    entries, size = [], 0
    for container in containers:
        with parsing(container.path):
            for entry in container.root.tables(2):
                offset, length = container.segments[entry.scalar(1, "I")]
                entries.append((entry.string(0), size + offset, length, entry.optional(2)))
        size += _aligned(len(container.data))
    flat = _serialise(entries)
    base = _aligned(_ALIGNMENT + len(flat))
    # The header goes after the root offset and the magic, and so moves the root.
    header = struct.pack("<4sIQQQQ", b"FH01", 40, 8 + _ALIGNMENT, len(flat) - 8, base, size).ljust(_ALIGNMENT, b"\0")
    root = struct.pack("<I", struct.unpack_from("<I", flat)[0] + _ALIGNMENT)
    out.write((root + flat[4:8] + header + flat[8:]).ljust(base, b"\0"))
    for container in containers:
        out.write(container.data)
        out.write(bytes(-len(container.data) % _ALIGNMENT))
    out.flush()


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _serialise(entries: list[tuple[str, int, int, Table | None]]) -> bytes:
    import flatbuffers
    import numpy as np

    builder = flatbuffers.Builder()

    def table(*fields: tuple[str, int]) -> int:
        builder.StartObject(len(fields))
        for slot, (kind, value) in enumerate(fields):
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return builder.EndObject()

    def vector(tables: list[int]) -> int:
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    link, segments, named = "UOffsetTRelative", [], []
    for index, (key, offset, length, layout) in enumerate(entries):
        copied = 0
        if layout:
            sizes = builder.CreateNumpyVector(np.array(layout.scalars(1, "i"), np.int32))
            order = builder.CreateByteVector(bytes(layout.scalars(2, "B")))
            copied = table(("Int8", layout.scalar(0, "b")), (link, sizes), (link, order))
        segments.append(table(("Uint64", offset), ("Uint64", length)))
        named.append(table((link, builder.CreateString(key)), ("Uint32", index), (link, copied)))
    builder.Finish(table(("Uint32", 0), (link, vector(segments)), (link, vector(named))), b"FT01")
    return bytes(builder.Output())
