"""Runs text through the stages: added tokens, normalizer, pre-tokenizer, model."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain

from tokenizer import byte_level
from tokenizer.added_tokens import AddedToken, TokenFinder
from tokenizer.fields import Fields
from tokenizer.leading import with_lead
from tokenizer.models.base import SubwordModel
from tokenizer.normalizers import build_normalizer
from tokenizer.patterns import TextSpan
from tokenizer.pre_tokenizers import PreTokenizer

MAX_CACHED_WORDS = 65_536
MAX_CACHED_LENGTH = 96


class EncodingPipeline:
    def __init__(self, file: Fields, model: SubwordModel, added: list[AddedToken]) -> None:
        self._normalize = build_normalizer(file)
        self._pre_tokenizer = PreTokenizer(file)
        self._subdivide = None if self._pre_tokenizer.defers_byte_mapping else model.subdivide
        self._model = model
        self._cache: dict[str | int, Sequence[int]] = {}  # threads that race on it only repeat some work
        normalized = [token for token in added if token.normalized]
        self.normalized_contents = {
            token.id: self._normalize(token.content) for token in normalized if not token.verbatim
        }
        self._in_original = TokenFinder({token.content: token for token in added if not token.normalized})
        spellings = ((self.normalized_contents.get(token.id, token.content), token) for token in normalized)
        self._in_normalized = TokenFinder({spelling: token for spelling, token in spellings if spelling})

    def encode(self, text: str, plain: Sequence[TextSpan], special: bool) -> list[int]:
        """No added token is recognised in the sorted `plain` spans, and without `special` no special one anywhere."""
        if self._pre_tokenizer.needs_lead:
            text = with_lead(text, 1)
        words: list[str | int] = []
        for offset, segment, token_id in self._in_original.split(text, plain, special):
            if segment and self._in_normalized:
                spans = self._normalized_spans(segment, offset, plain) if plain else ()
                for _, part, inner_id in self._in_normalized.split(self._normalize(segment), spans, special):
                    self._add(words, part, inner_id)
                self._add(words, "", token_id)
            else:
                self._add(words, segment and self._normalize(segment), token_id)
        try:  # a short text seldom has a new word
            return list(chain.from_iterable(map(self._cache.__getitem__, words)))
        except KeyError:
            pass
        return list(chain.from_iterable(map(self._ids_of(set(words)).__getitem__, words)))

    def _ids_of(self, words: set[str | int]) -> dict[str | int, Sequence[int]]:
        """Each distinct word is encoded once. An added token's id stands for itself."""
        ids: dict[str | int, Sequence[int]] = {}
        new = []
        for word in words:
            if isinstance(word, int):
                ids[word] = (word,)
            elif known := self._cache.get(word):
                ids[word] = known
            else:
                new.append(word)
        spelt = list(map(byte_level.to_alphabet, new)) if self._pre_tokenizer.defers_byte_mapping else new
        ids.update(zip(new, self._model.encode_many(spelt), strict=True))
        if len(self._cache) + len(new) > MAX_CACHED_WORDS:
            self._cache.clear()
        self._cache.update({word: ids[word] for word in new[:MAX_CACHED_WORDS] if len(word) <= MAX_CACHED_LENGTH})
        return ids

    def _add(self, words: list[str | int], text: str, token_id: int | None) -> None:
        """Append the words of normalized text, then the added token that follows it."""
        if text and self._subdivide:
            for word in self._pre_tokenizer.split(text):
                words += self._subdivide(word)
        elif text:
            words += self._pre_tokenizer.split(text)
        if token_id is not None:
            words.append(token_id)

    def _normalized_spans(self, segment: str, offset: int, plain: Sequence[TextSpan]) -> list[TextSpan]:
        """Where the plain spans lie in a segment once it is normalized."""
        first = bisect_right(plain, offset, key=lambda span: span[1])
        last = bisect_right(plain, offset + len(segment), key=lambda span: span[0])

        def moved(position: int) -> int:
            return len(self._normalize(segment[: max(position - offset, 0)]))

        return [(moved(start), moved(end)) for start, end in plain[first:last]]
