"""A BPE model's merges: read from the file's list into arrays, and looked up by pair."""

import reprlib
from array import array
from collections.abc import Callable
from itertools import chain, repeat
from operator import add, contains, getitem
from typing import Any

from tokenizer.definition import Tables
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields
from tokenizer.models.chains import END, bucket_count, link

SPREAD = 1009  # a pair's bucket is (left * SPREAD + right) % count
_BATCH = 2048  # merges read at a time, so that their strings stay in the processor's cache


def rank_finder(tables: Tables) -> Callable[[int, int], int]:
    """A function from a pair of ids to the rank of their merge, or END."""
    lefts, rights, latest, earlier = (tables[name] for name in ("lefts", "rights", "latest_merge", "earlier_merge"))
    count = len(latest)

    def rank_of(left: int, right: int) -> int:
        rank = latest[(left * SPREAD + right) % count]
        while rank != END and (rights[rank] != right or lefts[rank] != left):
            rank = earlier[rank]
        return rank

    return rank_of


def pack_merges(model: Fields, ids: dict[str, int]) -> Tables:
    merges = model.get("merges", list)
    if merges and isinstance(merges[0], str) and merges[0].startswith("#version"):
        merges = merges[1:]
    skipped = len(model.get("continuing_subword_prefix", str, ""))
    lefts, rights, merged = array("I"), array("I"), array("I")
    # There are up to a million merges, so they are checked one by one only once one has turned out wrong.
    try:
        for start in range(0, len(merges), _BATCH):
            halves = _halves(merges[start : start + _BATCH])
            firsts, seconds = halves[::2], halves[1::2]
            tails = map(getitem, seconds, repeat(slice(skipped, None))) if skipped else seconds
            for table, tokens in ((lefts, firsts), (rights, seconds), (merged, map(add, firsts, tails))):
                table.fromlist(list(map(ids.__getitem__, tokens)))
    except (KeyError, TypeError):
        raise _first_bad_merge(merges, ids, skipped, model.at("merges")) from None
    count = bucket_count(len(merges))
    latest, earlier = link([(left * SPREAD + right) % count for left, right in zip(lefts, rights, strict=True)], count)
    return {"lefts": lefts, "rights": rights, "merged": merged, "latest_merge": latest, "earlier_merge": earlier}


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
