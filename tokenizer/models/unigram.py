"""The unigram model: of all ways to cut a word into tokens, the one with the highest total score."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from math import inf

from tokenizer.definition import Tables
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields
from tokenizer.models.base import SubwordModel, no_unknown_token
from tokenizer.models.vocabulary import as_bytes, byte_ids

UNKNOWN_PENALTY = 10.0


class Unigram(SubwordModel):
    def __init__(self, fields: Fields, tables: Tables) -> None:
        super().__init__(fields, tables)
        self._scores = tables["scores"]  # -inf for a token that text never becomes
        self._unknown_id = fields.get("unk_id", int, None)
        self._unknown_score = fields.get("unk_score", float)
        self._byte_fallback = fields.get("byte_fallback", bool, False)
        if self._unknown_id is not None and self._unknown_id >= self.vocabulary.count:
            raise TokenizerError(f"{fields.at('unk_id')} is {self._unknown_id}, which is past the vocabulary.")

    @cached_property
    def _ids(self) -> dict[str, int]:
        if -inf not in self._scores:
            return self.vocabulary.ids
        return {token: index for token, index in self.vocabulary.ids.items() if self._scores[index] > -inf}

    @cached_property
    def _longest(self) -> dict[str, int]:
        """The length of the longest token that starts with two given characters."""
        return {token[:2]: len(token) for token in sorted(self._ids, key=len)}

    @cached_property
    def _byte_ids(self) -> list[int | None]:
        return byte_ids(self.vocabulary.ids) if self._byte_fallback else []

    def encode(self, word: str) -> Sequence[int]:
        ids: list[int] = []
        for piece in self._best_pieces(word):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += as_bytes(piece, self._byte_ids) or [self._unknown_id]
        return ids

    def _best_pieces(self, word: str) -> list[str]:
        """Neighbouring unknown characters make one piece."""
        starts, last_ids = self._best_paths(word)
        pieces, end = [], len(word)
        while end:
            start = starts[end]
            while start and last_ids[end] == last_ids[start] == self._unknown_id:
                start = starts[start]
            pieces.append(word[start:end])
            end = start
        return pieces[::-1]

    def _best_paths(self, word: str) -> tuple[list[int], list[int]]:
        """For each end: the start and the id of the last token on the best path to it."""
        known, scores, longest = self._ids, self._scores, self._longest
        best = array(scores.typecode, [0.0]) + array(scores.typecode, [-inf]) * len(word)  # summed as the oracle sums
        starts, last_ids = [0] * len(best), [0] * len(best)
        for start, character in enumerate(word):
            so_far = best[start]
            for end in range(start + 1, min(start + longest.get(word[start : start + 2], 1), len(word)) + 1):
                token_id = known.get(word[start:end])
                if token_id is not None and (total := so_far + scores[token_id]) > (before := best[end]):
                    best[end] = total
                    if best[end] > before:  # also after rounding to SentencePiece's 32 bits
                        starts[end], last_ids[end] = start, token_id
            if character not in known and (total := so_far + self._unknown_score) > best[start + 1]:
                if self._unknown_id is None:
                    raise no_unknown_token(character)
                best[start + 1], starts[start + 1], last_ids[start + 1] = total, start, self._unknown_id
        return starts, last_ids
