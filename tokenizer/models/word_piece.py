"""The two models that look words up: whole, or longest piece first."""

from collections.abc import Sequence
from functools import cached_property

from tokenizer.definition import Tables
from tokenizer.fields import Fields
from tokenizer.models.base import SubwordModel, no_unknown_token


class WordLevel(SubwordModel):
    def __init__(self, fields: Fields, tables: Tables) -> None:
        super().__init__(fields, tables)
        self._unknown_token = fields.get("unk_token", str)

    def encode(self, word: str) -> Sequence[int]:
        ids = self.vocabulary.ids
        return (ids[word],) if word in ids else self._unknown(word)

    def _unknown(self, word: str) -> Sequence[int]:
        if self._unknown_token not in self.vocabulary.ids:
            raise no_unknown_token(word)
        return (self.vocabulary.ids[self._unknown_token],)


class WordPiece(WordLevel):
    def __init__(self, fields: Fields, tables: Tables) -> None:
        super().__init__(fields, tables)
        self._prefix = fields.get("continuing_subword_prefix", str)
        self._longest_word = fields.get("max_input_chars_per_word", int)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary.tokens), default=0)

    def encode(self, word: str) -> Sequence[int]:
        if len(word) > self._longest_word:
            return self._unknown(word)
        known, ids, start = self.vocabulary.ids, [], 0
        while start < len(word):
            prefix = self._prefix if start else ""
            for end in range(min(len(word), start + self._longest_token), start, -1):
                if (piece := prefix + word[start:end]) in known:
                    break
            else:
                return self._unknown(word)
            ids.append(known[piece])
            start = end
        return ids
