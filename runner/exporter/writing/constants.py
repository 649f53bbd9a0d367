"""The constant segment: the one run of the file's bytes that operators, rather than delegates, can read."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from runner.exporter.writing.container import PteWriter, Span


class Constant(NamedTuple):
    """A tensor in the file's constant segment."""

    buffer: int
    shape: tuple[int, ...]
    dtype: str


class Constants:
    """The segment starts where the container is now, and ends with `close`."""

    def __init__(self, container: PteWriter) -> None:
        self._container, self._start = container, container.tell()
        self._spans: dict[bytes, Span] = {}
        self._known: dict[tuple[Span, tuple[int, ...]], Constant] = {}
        self.offsets = [0]  # entry 0 stands for "not a constant"

    def write(self, array: np.ndarray) -> Span:
        """In fp32. Equal arrays are written once."""
        data = array.astype(np.float32, copy=False).tobytes()
        if data not in self._spans:
            self._spans[data] = self._container.write([data])
        return self._spans[data]

    def add(self, array: np.ndarray) -> Constant:
        return self.register(self.write(array), array.shape)

    def register(self, span: Span, shape: Iterable[int], dtype: str = "FLOAT") -> Constant:
        """For bytes that have been written since the segment started."""
        key = span, tuple(shape)
        if key not in self._known:
            self.offsets.append(span.offset - self._start)
            self._known[key] = Constant(len(self.offsets) - 1, key[1], dtype)
        return self._known[key]

    def close(self) -> Span:
        return Span(self._start, self._container.tell() - self._start)
