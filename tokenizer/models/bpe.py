"""Byte-pair encoding from a list of merges."""

from collections.abc import Callable, Sequence

from tokenizer.definition import Tables
from tokenizer.fields import Fields
from tokenizer.models.base import SubwordModel, no_unknown_token
from tokenizer.models.chains import END, PAIR
from tokenizer.models.merging import NO_MERGE, WINDOW, merge_in_windows, word_cutter
from tokenizer.models.vocabulary import as_bytes

_BULK_CHARACTERS = 25_000  # with fewer, importing numpy takes longer than it saves
_BULK_MAX_SYMBOLS, _BULK_MIN_WORDS, _BULK_CELLS = 512, 32, 2**17


def _rank_finder(tables: Tables) -> Callable[[int, int], int]:
    """A function from a pair of ids to the rank of their merge."""
    pairs, latest, earlier = tables["pairs"], tables["latest_merge"], tables["earlier_merge"]
    count = len(latest)

    def rank_of(left: int, right: int) -> int:
        key = left * PAIR + right
        rank = latest[key % count]
        while rank != END and pairs[rank] != key:
            rank = earlier[rank]
        return rank

    return rank_of


class BPE(SubwordModel):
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
        self._tables = tables
        self._rank_of = _rank_finder(tables)
        if fields.has("glued_to_space"):
            self.subdivide = word_cutter(fields.get("glued_to_space", str))

    def encode(self, word: str) -> Sequence[int]:
        return self._finish(self._start(word))

    def encode_many(self, words: list[str]) -> list[Sequence[int]]:
        if sum(map(len, words)) < _BULK_CHARACTERS:
            return super().encode_many(words)
        from tokenizer.models.bulk_merging import BulkMerger

        merger = BulkMerger(self._tables)
        encoded: list[Sequence[int]] = list(map(self._start, words))
        by_size: dict[int, list[int]] = {}
        for index, symbols in enumerate(encoded):
            if len(symbols) > 1:
                by_size.setdefault(1 << len(symbols).bit_length(), []).append(index)
        for size, indices in by_size.items():
            step = max(_BULK_CELLS // size, 1)
            for start in range(0, len(indices), step):
                batch = indices[start : start + step]
                rows = [encoded[index] for index in batch]
                in_bulk = size <= _BULK_MAX_SYMBOLS and len(rows) >= _BULK_MIN_WORDS
                for index, ids in zip(batch, merger.merge(rows) if in_bulk else map(self._finish, rows), strict=True):
                    encoded[index] = ids
        return encoded

    def _finish(self, symbols: Sequence[int]) -> Sequence[int]:
        return merge_in_windows(self._merge, symbols) if len(symbols) > WINDOW else self._merge(symbols)

    def _start(self, word: str) -> tuple[int, ...]:
        """The symbols that merging starts from."""
        if self._whole_words and (whole := self.vocabulary.find(word)) is not None:
            return (whole,)
        if self._prefix or self._suffix:
            spelt = [word[0], *(self._prefix + character for character in word[1:])]
            spelt[-1] += self._suffix
            return self._with_unknowns(spelt, self.vocabulary.ids)
        try:
            return tuple(map(self._alphabet.__getitem__, word))
        except KeyError:
            return self._with_unknowns(word, self._alphabet)

    def _with_unknowns(self, characters: Sequence[str], ids: dict[str, int]) -> tuple[int, ...]:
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
        return (*symbols, *waiting)

    def _merge(self, symbols: Sequence[int], starts: list[int] | None = None) -> list[int]:
        """Join the pair of the lowest rank, the leftmost first, until none is left."""
        rank_of, merged = self._rank_of, self._tables["merged"]
        ids = list(symbols)
        ranks = [*map(rank_of, ids, ids[1:]), NO_MERGE]
        while (rank := min(ranks)) != NO_MERGE:
            index = ranks.index(rank)
            del ranks[index], ids[index]
            ids[index] = new = merged[rank]
            if index:
                ranks[index - 1] = rank_of(ids[index - 1], new)
            if index + 1 < len(ids):
                ranks[index] = rank_of(new, ids[index + 1])
            if starts:
                del starts[index + 1]
        return ids
