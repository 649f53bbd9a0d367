"""Byte-pair encoding with no list of merges: any two neighbours join if the result is a token, the best one first.

This is the model of tiktoken, Tekken, SentencePiece's BPE and llama2.c.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import repeat
from operator import add

from tokenizer.definition import Tables
from tokenizer.fields import Fields
from tokenizer.models.base import SubwordModel, no_unknown_token
from tokenizer.models.merging import NO_MERGE, WINDOW, glued_to_space, merge_in_windows, word_cutter
from tokenizer.models.vocabulary import as_bytes


class RankedBPE(SubwordModel):
    def __init__(self, fields: Fields, tables: Tables) -> None:
        super().__init__(fields, tables)
        self._token_ranks = tables["ranks"]  # NO_MERGE for a token that text never becomes
        self._whole_words = fields.get("ignore_merges", bool, False)
        self._unknown_id = fields.get("unk_id", int, None)
        self._byte_ids = fields.get("byte_ids", list, [])
        self._unused = set(fields.get("unused", list, []))  # steps on the way to other tokens, never results
        if fields.get("cut_at_spaces", bool, False):
            self.subdivide = word_cutter(glued_to_space(self.vocabulary))

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return dict(zip(self.vocabulary.tokens, self._token_ranks, strict=True))

    def encode(self, word: str) -> Sequence[int]:
        known = self.vocabulary.ids
        if self._whole_words and self._ranks.get(word, NO_MERGE) != NO_MERGE:
            return (known[word],)
        tokens = merge_in_windows(self._merge, word) if len(word) > WINDOW else self._merge(word)
        ids: list[int] = []
        for token in self._without_unused(tokens) if self._unused else tokens:
            if token in known:
                ids.append(known[token])
            elif fallback := as_bytes(token, self._byte_ids):
                ids += fallback
            elif self._unknown_id is None:
                raise no_unknown_token(token)
            elif ids[-1:] != [self._unknown_id]:
                ids.append(self._unknown_id)
        return ids

    def _without_unused(self, tokens: list[str]) -> Iterator[str]:
        for token in tokens:
            if token in self._unused and len(token) > 1:
                yield from self._without_unused(self._merge(token, min_tokens=2))
            else:
                yield token

    def _merge(self, word: str, starts: list[int] | None = None, min_tokens: int = 1) -> list[str]:
        rank_of = self._ranks.get
        tokens = list(word)
        ranks = [*map(rank_of, map(add, word, word[1:]), repeat(NO_MERGE)), NO_MERGE]
        while len(tokens) > min_tokens and (rank := min(ranks)) != NO_MERGE:
            index = ranks.index(rank)
            del ranks[index]
            tokens[index] += tokens.pop(index + 1)
            if index:
                ranks[index - 1] = rank_of(tokens[index - 1] + tokens[index], NO_MERGE)
            if index + 1 < len(tokens):
                ranks[index] = rank_of(tokens[index] + tokens[index + 1], NO_MERGE)
            if starts:
                del starts[index + 1]
        return tokens
