"""The patterns that a file gives to Split and Replace, matched as the reference matches them."""

import time
from functools import cached_property

import regex

from tokenizer import oniguruma, unicode
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields

Span = tuple[int, int]

MAX_PATTERN_LENGTH = 100_000
# A match may take this much processor time. Real patterns need about 0.1 microseconds for a character.
_SECONDS, _SECONDS_PER_CHARACTER = 2.0, 20e-6


class Pattern:
    """A regular expression in Oniguruma's syntax."""

    literal: str | None = None  # the only text that it matches, if the file gave a plain string

    def __init__(self, source: str, place: str) -> None:
        if len(source) > MAX_PATTERN_LENGTH:
            raise TokenizerError(f"{place} has {len(source):,} characters; the limit is {MAX_PATTERN_LENGTH:,}.")
        self._source = source
        self._place = place
        self._usual = self._compile({})

    @classmethod
    def read(cls, stage: Fields) -> "Pattern":
        fields = stage.child("pattern")
        if not fields.has("String"):
            return cls(fields.get("Regex", str), fields.place)
        return cls.of_literal(fields.get("String", str), fields.place)

    @classmethod
    def of_literal(cls, literal: str, place: str) -> "Pattern":
        pattern = cls("".join(rf"\x{{{ord(character):x}}}" for character in literal), place)
        pattern.literal = literal or None
        return pattern

    def _compile(self, disputed: dict[str, str]) -> regex.Pattern:
        try:
            return regex.compile(oniguruma.translate(self._source, disputed), regex.V1)
        except (TokenizerError, regex.error, RecursionError, OverflowError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", error)
            raise TokenizerError(f"{self._place} is not a regular expression that can be used: {reason}.") from None

    @cached_property
    def _exact(self) -> regex.Pattern:
        """Slower to build and to run, but right about characters that are newer than the reference."""
        return self._compile(unicode.disputed())

    def _compiled_for(self, text: str) -> regex.Pattern:
        return self._exact if not self.literal and unicode.may_be_disputed(text) else self._usual

    def _endless(self) -> TokenizerError:
        return TokenizerError(f"{self._place} backtracks without end on this text, and was stopped.")

    def tiling(self, text: str) -> list[str] | None:
        """The matches, if they cover the whole text. Most split patterns do, and this is much quicker than `spans`."""
        compiled = self._compiled_for(text)
        if compiled.groups:
            return None
        try:
            matches = compiled.findall(text, concurrent=False, timeout=_time_limit(text))
        except (TimeoutError, MemoryError):
            raise self._endless() from None
        return matches if all(matches) and sum(map(len, matches)) == len(text) else None

    def spans(self, text: str) -> list[Span]:
        compiled = self._compiled_for(text)
        spans: list[Span] = []
        try:
            for match in compiled.finditer(text, concurrent=False, timeout=_time_limit(text)) if text else ():
                start, end = span = match.span()
                if start == end:
                    return _spans_with_empty_matches(compiled, text)
                spans.append(span)
        except (TimeoutError, MemoryError):
            raise self._endless() from None
        return spans

    def replace(self, text: str, content: str) -> str:
        if self.literal:
            return text.replace(self.literal, content)
        spans = self.spans(text)
        starts = [0, *(end for _, end in spans)]
        ends = [*(start for start, _ in spans), len(text)]
        return content.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _time_limit(text: str) -> float:
    return _SECONDS + _SECONDS_PER_CHARACTER * len(text)


def _spans_with_empty_matches(compiled: regex.Pattern, text: str) -> list[Span]:
    """Where an empty match touches the previous one, the reference moves on a character; Python would not."""
    spans: list[Span] = []
    position = 0
    deadline = time.process_time() + _time_limit(text)
    while position <= len(text):
        match = compiled.search(text, position, timeout=max(deadline - time.process_time(), 0))
        if not match:
            break
        if spans and match.end() == spans[-1][1]:
            position += 1
        else:
            spans.append(match.span())
            position = match.end()
    return spans
