"""Turns a BPE model's lists into the arrays that `models.bpe` looks merges up in.

Gemma 3's merges name 1.5 million tokens. Looking each up in a dict takes longer than the reference's whole load, so
they are matched in bulk, by 64-bit fingerprints.
"""

import os
import re
import reprlib
from array import array
from itertools import chain
from typing import Any
from zlib import crc32

import numpy as np

from tokenizer.definition import Definition, Tables
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields
from tokenizer.models.chains import END, PAIR, find_all, link
from tokenizer.models.merging import glued_to_space
from tokenizer.models.vocabulary import Vocabulary, byte_ids

_BATCH = 8192  # strings at a time, so that the arrays stay in the processor's cache


def compile_bpe(model: Fields, ids: dict[str, int], packed: Tables) -> Definition:
    """What `BPE` needs besides the file's options and the packed vocabulary."""
    vocabulary = _Fingerprints(packed)
    settings = {
        "unk_id": ids.get(model.get("unk_token", str, None)),
        "byte_ids": byte_ids(ids) if model.get("byte_fallback", bool, False) else [],
        "glued_to_space": _glued_to_space(model, ids, packed),
    }
    tables = vocabulary.alphabet() | _merge_tables(model, ids, vocabulary)
    if model.get("ignore_merges", bool, False):
        checksums = np.fromiter(map(crc32, map(str.encode, ids)), np.int64, len(ids))
        tables["latest_token"], tables["earlier_token"] = map(_table, link(checksums))
    return Definition(settings, tables)


def _table(values: np.ndarray, typecode: str = "I") -> array:
    return array(typecode, values.astype(typecode).tobytes())


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class _Fingerprints:
    """A vocabulary, searched by sums of code points with a random weight for each position.

    No two tokens share a sum, so a token is never taken for another. A missing one passes about once in 10^13.
    """

    def __init__(self, packed: Tables) -> None:
        vocabulary = Vocabulary(packed)
        self._codes = _code_points(vocabulary.text.replace(vocabulary.separator, ""))
        self._bounds = bounds = np.asarray(packed["lengths_so_far"], np.int64)
        self._lengths = lengths = np.diff(bounds)
        self._ids = np.asarray(packed["ids"], np.int64) if packed["ids"] else np.arange(len(lengths))
        while True:
            self._weights = np.frombuffer(os.urandom(8 * (lengths.max(initial=0) + 1)), np.uint64)
            self._sums = np.empty(len(lengths), np.uint64)
            for start in range(0, len(lengths), _BATCH):
                end = min(start + _BATCH, len(lengths))
                self._sums[start:end] = self._sum(self._codes[bounds[start] : bounds[end]], lengths[start:end])
            if np.diff(np.sort(self._sums)).all():
                break
        self._chains = link(self._sums)

    def _sum(self, codes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        ends = lengths.cumsum()
        positions = np.arange(len(codes)) - (ends - lengths).repeat(lengths)
        running = np.zeros(len(codes) + 1, np.uint64)
        np.cumsum(self._weights.take(positions, mode="clip") * (2 * codes + 1), out=running[1:])
        return running[ends] - running[ends - lengths]

    def ids(self, codes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The ids of tokens that are given back to back."""
        found = find_all(self._sum(codes, lengths), self._sums, *self._chains)
        if (found == END).any():
            raise ValueError("not a token")
        return self._ids[found]

    def alphabet(self) -> Tables:
        single = np.flatnonzero(self._lengths == 1)
        return {"characters": _table(self._codes[self._bounds[single]]), "character_ids": _table(self._ids[single])}


def _merge_tables(model: Fields, ids: dict[str, int], vocabulary: _Fingerprints) -> Tables:
    merges = model.get("merges", list)
    if merges and isinstance(merges[0], str) and merges[0].startswith("#version"):
        merges = merges[1:]
    skipped = len(model.get("continuing_subword_prefix", str, ""))
    pairs, merged = np.empty(len(merges), np.int64), np.empty(len(merges), np.int64)
    try:
        for start in range(0, len(merges), _BATCH):
            codes, lengths = _halves(merges[start : start + _BATCH])
            halves = vocabulary.ids(codes, lengths)
            pairs[start : start + _BATCH] = halves[::2] * PAIR + halves[1::2]
            merged[start : start + _BATCH] = vocabulary.ids(*_joined(codes, lengths, skipped))
    except (TypeError, ValueError):
        raise _first_bad_merge(merges, ids, skipped, model.at("merges")) from None
    latest, earlier = map(_table, link(pairs))
    return {"pairs": _table(pairs, "q"), "merged": _table(merged), "latest_merge": latest, "earlier_merge": earlier}


def _halves(merges: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The code points and the lengths of left, right, left, right..., from pairs or from "left right" strings."""
    lengths = np.fromiter(map(len, merges), np.int64, len(merges))
    if set(map(type, merges)) == {list} and (lengths == 2).all():
        halves = list(chain.from_iterable(merges))
        return _code_points("".join(halves)), np.fromiter(map(len, halves), np.int64, len(halves))
    codes = _code_points(" ".join(merges) + " ")
    spaces = np.flatnonzero(codes == ord(" "))
    if not np.array_equal(spaces[1::2], (lengths + 1).cumsum() - 1):
        raise ValueError("not pairs")
    return codes[codes != ord(" ")], np.diff(spaces, prepend=-1) - 1


def _joined(codes: np.ndarray, lengths: np.ndarray, skipped: int) -> tuple[np.ndarray, np.ndarray]:
    """The results of merges: each right half loses its first `skipped` characters, the mark of a word's inside."""
    if not skipped:
        return codes, lengths[::2] + lengths[1::2]
    lost = np.minimum(lengths[1::2], skipped)
    runs = np.stack([lengths[::2], lost, lengths[1::2] - lost], axis=1)
    return codes[np.tile([True, False, True], len(lost)).repeat(runs.ravel())], runs[:, 0] + runs[:, 2]


def _first_bad_merge(merges: list[Any], ids: dict[str, int], skipped: int, place: str) -> TokenizerError:
    for index, merge in enumerate(merges):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        if not isinstance(pair, list) or list(map(type, pair)) != [str, str]:
            return TokenizerError(f"{place}[{index}] should be two tokens, not {reprlib.repr(merge)}.")
        for token in (*pair, pair[0] + pair[1][skipped:]):
            if token not in ids:
                return TokenizerError(f"{place}[{index}] needs {reprlib.repr(token)}, which is not in the vocabulary.")
    return TokenizerError(f"{place} mixes pairs and strings.")


def _glued_to_space(model: Fields, ids: dict[str, int], tables: Tables) -> str | None:
    """None where pieces of a word might not encode as they do inside it."""
    options = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    unknown = model.get("unk_token", str, None)
    if "▁" not in ids or unknown is None or any(model.values.get(option) for option in options):
        return None
    vocabulary = Vocabulary(tables)
    if vocabulary.shares_ids() or unknown + "▁" in vocabulary.text or re.search("<0x..>▁", vocabulary.text):
        return None
    return None if unknown.startswith("▁") else glued_to_space(vocabulary)
