"""Merges thousands of words at once with numpy: each round makes the best merge of every word."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from tokenizer.definition import Tables
from tokenizer.models.chains import END, PAIR, find_all

_GONE = -1


class BulkMerger:
    def __init__(self, tables: Tables) -> None:
        self._pairs = np.frombuffer(tables["pairs"], np.int64)
        self._merged, self._latest, self._earlier = (
            np.frombuffer(tables[name], np.int32) for name in ("merged", "latest_merge", "earlier_merge")
        )

    def _ranks(self, lefts: np.ndarray, rights: np.ndarray) -> np.ndarray:
        return find_all(lefts.astype(np.int64) * PAIR + rights, self._pairs, self._latest, self._earlier)

    def merge(self, words: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
        """The words should be of like length: each has a row as wide as the longest, with a spare cell at the end."""
        lengths = np.fromiter(map(len, words), np.intp, len(words))
        width = int(lengths.max()) + 1
        filled = np.flatnonzero(np.arange(width) < lengths[:, None])
        ids = np.full(len(words) * width, _GONE, np.int32)
        ids[filled] = np.fromiter(chain.from_iterable(words), np.int32, len(filled))
        ranks = np.full(len(ids), END, np.int32)  # of each cell with the following one
        ranks[filled] = self._ranks(ids[filled], ids[filled + 1])
        self._merge_rows(ids, ranks, width)
        kept = ids != _GONE
        tokens = tuple(ids[kept].tolist())
        ends = kept.reshape(-1, width).sum(axis=1).cumsum().tolist()
        return [tokens[start:end] for start, end in pairwise([0, *ends])]

    def _merge_rows(self, ids: np.ndarray, ranks: np.ndarray, width: int) -> None:
        # Cells are a linked list. Before a word's first comes another row's spare cell, which merges with nothing.
        following, preceding = np.arange(1, len(ids) + 1), np.arange(-1, len(ids) - 1)
        rows = np.arange(len(ids) // width)
        while rows.size:
            cells = rows * width + ranks.reshape(-1, width).take(rows, axis=0).argmin(axis=1)
            unfinished = ranks[cells] != END
            rows, cells = rows[unfinished], cells[unfinished]
            before, absorbed = preceding[cells], following[cells]
            following[cells] = after = following[absorbed]
            preceding[after] = cells
            ids[cells] = self._merged[ranks[cells]]
            ids[absorbed], ranks[absorbed] = _GONE, END
            changed = np.concatenate([before, cells])
            ranks[changed] = self._ranks(ids[changed], ids[np.concatenate([cells, after])])
