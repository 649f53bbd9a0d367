"""Byte-pair encoding from a list of merges."""

import re
import reprlib
from array import array
from collections.abc import Sequence
from itertools import chain, pairwise, repeat
from operator import add, contains, getitem
from typing import Any

from tokenizer.definition import Definition, Tables
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields
from tokenizer.models.base import Model, no_unknown_token
from tokenizer.models.merging import NO_MERGE, WINDOW, glued_to_space, merge_in_windows, word_cutter
from tokenizer.models.vocabulary import Vocabulary, as_bytes, byte_ids


class _Ranks(dict[int, dict[int, int]]):
    """`ranks[left][right]`. A row is built when it is first used: a short prompt needs few of them.

    The merges of each left token are a linked list, which is quicker to make at the first load than a sorted one.
    """

    def __init__(self, tables: Tables) -> None:
        self._first, self._following, self._rights = tables["first_rank"], tables["following_rank"], tables["rights"]

    def __missing__(self, left: int) -> dict[int, int]:
        following, rights = self._following, self._rights
        row, rank = {}, self._first[left]
        while rank != NO_MERGE:
            row[rights[rank]] = rank
            rank = following[rank]
        self[left] = row
        return row


class BPE(Model):
    def __init__(self, fields: Fields, tables: Tables) -> None:
        super().__init__(fields, tables)
        self._prefix = fields.get("continuing_subword_prefix", str, "")
        self._suffix = fields.get("end_of_word_suffix", str, "")
        self._fuse_unknown = fields.get("fuse_unk", bool, False)
        self._drop_unknown = fields.get("unk_token", str, None) is None
        self._unknown_id = fields.get("unk_id", int, None)
        self._byte_ids = fields.get("byte_ids", list)
        self._whole_words = fields.get("ignore_merges", bool, False)
        self._alphabet = dict(zip(map(chr, tables["characters"]), tables["character_ids"], strict=True))
        self._ranks = _Ranks(tables)
        self._merged = tables["merged"]
        if fields.has("glued_to_space"):
            self.subdivide = word_cutter(fields.get("glued_to_space", str))

    def encode(self, word: str) -> Sequence[int]:
        if self._whole_words and (whole := self.vocabulary.ids.get(word)) is not None:
            return (whole,)
        symbols = self._symbols(word)
        return merge_in_windows(self._merge, tuple(symbols)) if len(symbols) > WINDOW else self._merge(symbols)

    def _symbols(self, word: str) -> list[int]:
        if self._prefix or self._suffix:
            spelt = [word[0], *(self._prefix + character for character in word[1:])]
            spelt[-1] += self._suffix
            return self._with_unknowns(spelt, self.vocabulary.ids)
        try:
            return list(map(self._alphabet.__getitem__, word))
        except KeyError:
            return self._with_unknowns(word, self._alphabet)

    def _with_unknowns(self, characters: Sequence[str], ids: dict[str, int]) -> list[int]:
        symbols: list[int] = []
        waiting: list[int] = []  # as in the reference, byte tokens overtake an unknown one
        for character in characters:
            if character in ids:
                symbols += [*waiting, ids[character]]
                waiting = []
            elif fallback := as_bytes(character, self._byte_ids):
                symbols += fallback
            elif not self._drop_unknown:
                if self._unknown_id is None:
                    raise no_unknown_token(character)
                symbols += [] if self._fuse_unknown else waiting
                waiting = [self._unknown_id]
        return symbols + waiting

    def _merge(self, symbols: Sequence[int], starts: list[int] | None = None) -> list[int]:
        """Join the pair of the lowest rank, the leftmost first, until none is left."""
        rows, merged = self._ranks, self._merged
        ids = [*symbols, -1]  # nothing merges with the end
        ranks = [rows[left].get(right, NO_MERGE) for left, right in pairwise(ids)]
        while ranks and (rank := min(ranks)) != NO_MERGE:
            index = ranks.index(rank)
            del ranks[index], ids[index]
            ids[index] = new = merged[rank]
            ranks[index] = rows[new].get(ids[index + 1], NO_MERGE)
            if index:
                ranks[index - 1] = rows[ids[index - 1]].get(new, NO_MERGE)
            if starts:
                del starts[index + 1]
        ids.pop()
        return ids


def compile_bpe(fields: Fields, ids: dict[str, int], tables: Tables) -> Definition:
    """What `BPE` needs besides the file's options and the packed vocabulary."""
    characters = [token for token in ids if len(token) == 1]
    settings = {
        "unk_id": ids.get(fields.get("unk_token", str, None)),
        "byte_ids": byte_ids(ids) if fields.get("byte_fallback", bool, False) else [],
        "glued_to_space": _glued_to_space(fields, ids, tables),
    }
    alphabet = {"characters": array("I", map(ord, characters)), "character_ids": array("I", map(ids.get, characters))}
    return Definition(settings, alphabet | _merge_tables(fields, ids))


def _glued_to_space(fields: Fields, ids: dict[str, int], tables: Tables) -> str | None:
    """None where pieces of a word might not encode as they do inside it."""
    options = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
    unknown = fields.get("unk_token", str, None)
    if "▁" not in ids or unknown is None or any(fields.values.get(option) for option in options):
        return None
    vocabulary = Vocabulary(tables)
    if vocabulary.shares_ids() or unknown + "▁" in vocabulary.text or re.search("<0x..>▁", vocabulary.text):
        return None
    return None if unknown.startswith("▁") else glued_to_space(vocabulary)


def _merge_tables(fields: Fields, ids: dict[str, int]) -> Tables:
    merges = fields.get("merges", list)
    if merges and isinstance(merges[0], str) and merges[0].startswith("#version"):
        merges = merges[1:]
    skipped = len(fields.get("continuing_subword_prefix", str, ""))
    # There are up to a million merges, so they are checked one by one only once one has turned out wrong.
    try:
        halves = _halves(merges)
        lefts, rights = halves[::2], halves[1::2]
        tails = map(getitem, rights, repeat(slice(skipped, None))) if skipped else rights
        left_ids, right_ids, merged = (list(map(ids.__getitem__, t)) for t in (lefts, rights, map(add, lefts, tails)))
    except (KeyError, TypeError):
        raise _first_bad_merge(merges, ids, skipped, fields.at("merges")) from None
    first = array("I", [NO_MERGE]) * (max(ids.values(), default=0) + 1)
    following = array("I", [NO_MERGE]) * len(merges)
    for rank in reversed(range(len(merges))):
        left = left_ids[rank]
        following[rank] = first[left]
        first[left] = rank
    return {
        "first_rank": first,
        "following_rank": following,
        "rights": array("I", right_ids),
        "merged": array("I", merged),
    }


def _halves(merges: list[Any]) -> list[str]:
    """[left, right, left, right, ...] from pairs or from "left right" strings."""
    if set(map(type, merges)) <= {list} and set(map(len, merges)) <= {2}:
        return list(chain.from_iterable(merges))
    halves = " ".join(merges).split(" ")
    if len(halves) != 2 * len(merges) or not all(map(contains, merges, repeat(" "))):
        raise TypeError("not pairs")
    return halves


def _first_bad_merge(merges: list[Any], ids: dict[str, int], skipped: int, place: str) -> TokenizerError:
    for index, merge in enumerate(merges):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        if not isinstance(pair, list) or list(map(type, pair)) != [str, str]:
            return TokenizerError(f"{place}[{index}] should be two tokens, not {reprlib.repr(merge)}.")
        for token in (*pair, pair[0] + pair[1][skipped:]):
            if token not in ids:
                return TokenizerError(f"{place}[{index}] needs {reprlib.repr(token)}, which is not in the vocabulary.")
    return TokenizerError(f"{place} mixes pairs and strings.")
