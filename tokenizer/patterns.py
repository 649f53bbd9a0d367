"""The patterns that a file gives to Split and Replace, matched as the reference matches them."""

import time

import regex

from tokenizer import oniguruma, unicode
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields

TextSpan = tuple[int, int]

MAX_PATTERN_LENGTH = 1_000_000
# A search may take this much processor time. Real patterns need about 0.1 microseconds for a character.
_SECONDS, _SECONDS_PER_CHARACTER = 2.0, 20e-6


def read_pattern(stage: Fields, *, tiles: bool = False) -> "Pattern":
    fields = stage.child("pattern")
    if not fields.has("String"):
        return Expression(fields.get("Regex", str), fields.place, tiles=tiles)
    text = fields.get("String", str)
    return Literal(text) if text else Expression("", fields.place)


class Literal:
    """A plain string."""

    def __init__(self, text: str) -> None:
        self.text = text

    def spans(self, text: str) -> list[TextSpan]:
        spans, end = [], 0
        while (start := text.find(self.text, end)) >= 0:
            end = start + len(self.text)
            spans.append((start, end))
        return spans

    def replace(self, text: str, content: str) -> str:
        return text.replace(self.text, content)


class Expression:
    """A regular expression in Oniguruma's syntax."""

    def __init__(self, source: str, place: str, *, tiles: bool = False) -> None:
        """`tiles` says that `tiling` is what will be used, so that only one form is compiled at load."""
        if len(source) > MAX_PATTERN_LENGTH:
            raise TokenizerError(f"{place} has {len(source):,} characters; the limit is {MAX_PATTERN_LENGTH:,}.")
        self._source, self._place = source, place
        self._forms: dict[tuple[bool, bool], regex.Pattern] = {}
        # References, \G and \K would notice that the pattern is wrapped in a group.
        self._can_tile = tiles and not any(f"\\{c}" in source for c in "123456789gkGK")
        self._compiled_for("", self._can_tile)

    def _compiled_for(self, text: str, repeated: bool) -> regex.Pattern:
        """The form that is right about characters newer than the reference is slow, and is kept for those."""
        disputed = unicode.may_be_disputed(text)
        if (disputed, repeated) not in self._forms:
            try:
                source = oniguruma.translate(self._source, unicode.disputed() if disputed else {})
                self._forms[disputed, repeated] = regex.compile(
                    f"({source}){{1,1024}}" if repeated else source, regex.V1, cache_pattern=False
                )
            except (TokenizerError, regex.error, RecursionError, OverflowError) as error:
                reason = "too much nesting" if isinstance(error, RecursionError) else getattr(error, "msg", error)
                raise TokenizerError(f"{self._place} is not a usable regular expression: {reason}.") from None
        return self._forms[disputed, repeated]

    def _endless(self) -> TokenizerError:
        return TokenizerError(f"{self._place} backtracks without end on this text, and was stopped.")

    def tiling(self, text: str) -> list[str] | None:
        """The matches, if they cover the whole text, as those of most split patterns do.

        `regex` reads the clock at every match, which takes longer than matching a word. So one match takes many words.
        """
        if not self._can_tile:
            return None
        words: list[str] = []
        position = 0
        try:
            for match in self._compiled_for(text, True).finditer(text, concurrent=False, timeout=_time_limit(text)):
                if match.start() != position:
                    return None
                words += match.captures(1)
                position = match.end()
        except (TimeoutError, MemoryError):
            raise self._endless() from None
        return words if position == len(text) and all(words) else None

    def spans(self, text: str) -> list[TextSpan]:
        compiled = self._compiled_for(text, False)
        spans: list[TextSpan] = []
        try:
            for match in compiled.finditer(text, concurrent=False, timeout=_time_limit(text)) if text else ():
                start, end = span = match.span()
                if start >= end:
                    return _spans_with_empty_matches(compiled, text)
                spans.append(span)
        except (TimeoutError, MemoryError):
            raise self._endless() from None
        return spans

    def replace(self, text: str, content: str) -> str:
        spans = self.spans(text)
        starts = [0, *(end for _, end in spans)]
        ends = [*(start for start, _ in spans), len(text)]
        return content.join(text[start:end] for start, end in zip(starts, ends, strict=True))


Pattern = Literal | Expression


def _time_limit(text: str) -> float:
    return _SECONDS + _SECONDS_PER_CHARACTER * len(text)


def _spans_with_empty_matches(compiled: regex.Pattern, text: str) -> list[TextSpan]:
    """Where an empty match touches the previous one, the reference moves on a character; Python would not."""
    spans: list[TextSpan] = []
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
