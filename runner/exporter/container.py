"""The .pte file: data is streamed to disk first, and the program then goes into the room left at the front."""

import hashlib
import struct
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np

from runner.exporter.flatbuffer import Table, program_schema

ALIGNMENT = 128
PAGE = 16384  # the largest page size among the platforms that map the file
OVERREAD = 16  # XNNPACK's kernels may read this far past a buffer


class Span(NamedTuple):
    """Bytes already in the file. The offset counts from the start of the data."""

    offset: int
    size: int
    digest: str = ""


def round_up(size: int, step: int = ALIGNMENT) -> int:
    return -(-size // step) * step


class PteWriter:
    def __init__(self, file: BinaryIO, program_bytes: int) -> None:
        self._file = file
        self._data_start = round_up(program_bytes, PAGE)
        self._segments: dict[Span, int] = {}
        self._named: dict[str, int] = {}
        file.seek(self._data_start)

    def tell(self) -> int:
        return self._file.tell() - self._data_start

    def write(self, chunks: Iterable[np.ndarray | bytes]) -> Span:
        """Append the chunks as one aligned run."""
        start, digest = self.tell(), hashlib.sha256()
        for chunk in chunks:
            data = chunk if isinstance(chunk, bytes) else np.ascontiguousarray(chunk).data
            digest.update(data)
            self._file.write(data)
        size = self.tell() - start
        self._file.write(bytes(round_up(size + OVERREAD) - size))
        return Span(start, size, digest.hexdigest()[:16])

    def segment(self, span: Span) -> int:
        return self._segments.setdefault(span, len(self._segments))

    def name(self, key: str, span: Span) -> None:
        if key not in self._named:
            self._named[key] = self.segment(span)

    def finish(self, plans: list[Table], constants: Span, constant_offsets: list[int]) -> None:
        constant_segment = {"segment_index": self.segment(constants), "offsets": constant_offsets}
        program = program_schema().serialize(
            {
                "execution_plan": plans,
                "constant_buffer": [],
                "backend_delegate_data": [],
                "segments": [{"offset": span.offset, "size": span.size} for span in self._segments],
                "constant_segment": constant_segment,
                "mutable_data_segments": [],
                "named_data": [{"key": key, "segment_index": index} for key, index in self._named.items()],
            }
        )
        size = len(program) + ALIGNMENT
        assert size <= self._data_start, "the program outgrew the room kept for it"
        # The extended header goes between the identifier and the rest, which moves the root table.
        header = struct.pack("<4sIQQQ", b"eh00", 32, size, self._data_start, self.tell())
        root, identifier = struct.unpack_from("<I4s", program)
        self._file.seek(0)
        self._file.write(struct.pack(f"<I4s{ALIGNMENT}s", root + ALIGNMENT, identifier, header) + program[8:])
