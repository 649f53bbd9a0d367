"""The .pte file: data is streamed to disk first, and the program then goes into the room left at the front."""

import hashlib
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np

from runner.program.writer import TableFields, round_up, serialize_program

PAGE = 16384  # the largest page size among the platforms that map the file
OVERREAD = 16  # XNNPACK's kernels may read this far past a buffer


class Span(NamedTuple):
    """Bytes already in the file. The offset counts from the start of the data."""

    offset: int
    size: int
    digest: str = ""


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

    def finish(self, plans: list[TableFields], constants: Span, constant_offsets: list[int]) -> None:
        constant_segment = {"segment_index": self.segment(constants), "offsets": constant_offsets}
        program = {
            "execution_plan": plans,
            "constant_buffer": [],
            "backend_delegate_data": [],
            "segments": [{"offset": span.offset, "size": span.size} for span in self._segments],
            "constant_segment": constant_segment,
            "mutable_data_segments": [],
            "named_data": [{"key": key, "segment_index": index} for key, index in self._named.items()],
        }
        data = serialize_program(program, self._data_start, self.tell())
        assert len(data) <= self._data_start, "the program outgrew the room kept for it"
        self._file.seek(0)
        self._file.write(data)
