"""Runs text through the stages: added tokens, normalizer, pre-tokenizer, model."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain

from tokenizer import byte_level
from tokenizer.added_tokens import AddedToken, TokenFinder
from tokenizer.fields import Fields
from tokenizer.leading import with_lead
from tokenizer.models.base import Model
from tokenizer.normalizers import build_normalizer
from tokenizer.patterns import Span
from tokenizer.pre_tokenizers import PreTokenizer

MAX_CACHED_WORDS = 65_536
MAX_CACHED_LENGTH = 96


class _WordCache(dict[str | int, Sequence[int]]):
    """The ids of each word; an added token's id stands for itself. Threads that race only repeat some work."""

    def __init__(self, model: Model, spell_bytes: bool) -> None:
        self._encode, self._spell_bytes = model.encode, spell_bytes

    def __missing__(self, word: str | int) -> Sequence[int]:
        if len(self) >= MAX_CACHED_WORDS:
            self.clear()
        if isinstance(word, int):
            ids = self[word] = (word,)
            return ids
        encoded = tuple(self._encode(byte_level.spell(word) if self._spell_bytes else word))
        if len(word) <= MAX_CACHED_LENGTH:
            self[word] = encoded
        return encoded


class Encoder:
    def __init__(self, file: Fields, model: Model, added: list[AddedToken]) -> None:
        self._normalize = build_normalizer(file)
        self._pre_tokenizer = PreTokenizer(file)
        self._subdivide = None if self._pre_tokenizer.leaves_bytes_unspelt else model.subdivide
        self._words = _WordCache(model, self._pre_tokenizer.leaves_bytes_unspelt)
        normalized = [token for token in added if token.normalized]
        self.respelt = {token.id: self._normalize(token.content) for token in normalized if not token.verbatim}
        self._in_original = TokenFinder({token.content: token for token in added if not token.normalized})
        spellings = ((self.respelt.get(token.id, token.content), token) for token in normalized)
        self._in_normalized = TokenFinder({spelling: token for spelling, token in spellings if spelling})
        self._has_normalized_special = any(token.special for token in normalized)

    def encode(self, text: str, plain: Sequence[Span]) -> list[int]:
        """Special tokens are not recognised in the sorted `plain` spans."""
        if self._pre_tokenizer.needs_lead:
            text = with_lead(text, 1)
        words: list[str | int] = []
        for offset, segment, token_id in self._in_original.split(text, plain):
            if segment and self._in_normalized:
                self._add_with_normalized_tokens(words, segment, self._normalized_spans(segment, offset, plain))
            elif segment:
                self._add_words(words, self._normalize(segment))
            if token_id is not None:
                words.append(token_id)
        return list(chain.from_iterable(map(self._words.__getitem__, words)))

    def _add_with_normalized_tokens(self, words: list[str | int], segment: str, plain: Sequence[Span]) -> None:
        for _, text, token_id in self._in_normalized.split(self._normalize(segment), plain):
            self._add_words(words, text)
            if token_id is not None:
                words.append(token_id)

    def _add_words(self, words: list[str | int], text: str) -> None:
        if not text:
            return
        if self._subdivide:
            for word in self._pre_tokenizer.split(text):
                words += self._subdivide(word)
        else:
            words += self._pre_tokenizer.split(text)

    def _normalized_spans(self, segment: str, offset: int, plain: Sequence[Span]) -> list[Span]:
        """Where the plain spans lie in a segment once it is normalized."""
        if not self._has_normalized_special:
            return []
        first = bisect_right(plain, offset, key=lambda span: span[1])
        last = bisect_right(plain, offset + len(segment), key=lambda span: span[0])

        def moved(position: int) -> int:
            return len(self._normalize(segment[: max(position - offset, 0)]))

        return [(moved(start), moved(end)) for start, end in plain[first:last]]
