"""The second stage: text to words, which the model then encodes one by one. No step takes or gives an empty word."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise

from tokenizer import byte_level, unicode
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields
from tokenizer.leading import Leading, cut, keeping_lead
from tokenizer.patterns import Expression, Literal, TextSpan, read_pattern

Splitter = Callable[[str], list[str]]

_BEHAVIORS = ("Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous")
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _divide(text: str, matches: Iterable[TextSpan], behavior: str, invert: bool = False) -> list[str]:
    """Cut text at its delimiters: the matches, or with `invert` what lies between them."""
    parts, position = [], 0  # (start, end, is a delimiter)
    for start, end in matches:
        if start > position:
            parts.append((position, start, invert))
        parts.append((start, end, not invert))
        position = end
    if position < len(text):
        parts.append((position, len(text), invert))
    if behavior == "Removed":
        return [cut(text, start, end) for start, end, delimiter in parts if start < end and not delimiter]
    joined = _JOINED[behavior]
    starts = [start for (_, _, left), (start, _, right) in pairwise(parts) if (left, right) not in joined]
    return [cut(text, start, end) for start, end in pairwise([0, *starts, len(text)]) if start < end]


# Which neighbours stay in one word, by whether each is a delimiter.
_JOINED = {
    "Isolated": [],
    "MergedWithPrevious": [(False, True)],
    "MergedWithNext": [(True, False)],
    "Contiguous": [(True, True), (False, False)],
}


def _on_literal(pattern: Literal, behavior: str, invert: bool) -> Splitter:
    def split(text: str) -> list[str]:
        return _divide(text, pattern.spans(text), behavior, invert) if invert or pattern.text in text else [text]

    return split


def _on_expression(pattern: Expression, behavior: str, invert: bool) -> Splitter:
    def split(text: str) -> list[str]:
        words = None if isinstance(text, Leading) else pattern.tiling(text)
        return words or _divide(text, pattern.spans(text), behavior, invert)

    return split


def _on_characters(delimiter: re.Pattern[str], behavior: str) -> Splitter:
    return lambda text: _divide(text, map(re.Match.span, delimiter.finditer(text)), behavior)


def _keeping(word: re.Pattern[str]) -> Splitter:
    """The matches are the words, and the rest goes."""

    def split(text: str) -> list[str]:
        if isinstance(text, Leading):
            return [cut(text, *match.span()) for match in word.finditer(text)]
        return word.findall(text)

    return split


def _keeping_classes(template: str) -> Splitter:
    """`_keeping` for a pattern that names Unicode tables."""

    @cache
    def step(for_ascii: bool) -> Splitter:
        return _keeping(unicode.pattern(template, for_ascii))

    return lambda text: step(text.isascii())(text)


def _rewriting(rewrite: Callable[[str], str]) -> Splitter:
    rewrite = keeping_lead(rewrite)
    return lambda text: [rewrite(text)]


_SPELL_BYTES = _rewriting(byte_level.to_alphabet)


def _byte_level(stage: Fields) -> list[Splitter]:
    steps = []
    if stage.get("add_prefix_space", bool):
        steps.append(_rewriting(lambda text: text if text.startswith(" ") else " " + text))
    if stage.get("use_regex", bool, True):
        steps.append(_on_expression(Expression(_GPT2_PATTERN, stage.place, tiles=True), "Isolated", invert=False))
    return [*steps, _SPELL_BYTES]


def prepend_scheme(metaspace: Fields) -> str:
    default = "always" if metaspace.get("add_prefix_space", bool, True) else "never"
    return metaspace.choice("prepend_scheme", ("always", "first", "never"), default)


class _Metaspace:
    def __init__(self, stage: Fields) -> None:
        self.scheme = prepend_scheme(stage)
        self._mark = mark = stage.character("replacement")
        self._replace = keeping_lead(lambda text: text.replace(" ", mark))
        self._prepend = keeping_lead(lambda text: mark + text)
        word = "{0}[^{0}]*|[^{0}]+".format(re.escape(mark))
        self._split = _keeping(re.compile(word)) if stage.get("split", bool, True) else None

    def __call__(self, text: str) -> list[str]:
        if self.scheme == "always" and type(text) is str and " " not in text and self._mark not in text:
            return [self._mark + text]  # an earlier step has cut it into words
        text = self._replace(text)
        wanted = self.scheme == "always" or (self.scheme == "first" and isinstance(text, Leading))
        if wanted and not text.startswith(self._mark):
            text = self._prepend(text)
        return self._split(text) if self._split else [text]


def _split(stage: Fields) -> list[Splitter]:
    behavior, invert = stage.choice("behavior", _BEHAVIORS), stage.get("invert", bool, False)
    pattern = read_pattern(stage, tiles=behavior == "Isolated" or (behavior == "Removed" and invert))
    if isinstance(pattern, Literal):
        return [_on_literal(pattern, behavior, invert)]
    return [_on_expression(pattern, behavior, invert)]


def _digits(stage: Fields) -> list[Splitter]:
    repeat = "" if stage.get("individual_digits", bool) else "+"
    return [_keeping_classes(f"[^<numeric>]+|[<numeric>]{repeat}")]


def _punctuation(stage: Fields) -> list[Splitter]:
    return [_on_characters(unicode.pattern("[<punctuation>]"), stage.choice("behavior", _BEHAVIORS, "Isolated"))]


def _fixed_length(stage: Fields) -> list[Splitter]:
    length = stage.get("length", int, 5)
    if length == 0:
        raise TokenizerError(f"{stage.at('length')} should be at least 1.")
    return [lambda text: [cut(text, start, start + length) for start in range(0, len(text), length)]]


def _by_script(text: str) -> list[str]:
    """As in the reference, whatever comes before the first character that has a script is lost."""
    starts, current = [], 0
    for position, script in enumerate(map(unicode.script, text)):
        if script not in (0, current):
            starts.append(position)
            current = script
    return [cut(text, start, end) for start, end in pairwise([*starts, len(text)])]


_BUILDERS: dict[str, Callable[[Fields], list[Splitter]]] = {
    "BertPreTokenizer": lambda _: [_keeping_classes("[^<whitespace><punctuation>]+|[<punctuation>]")],
    "ByteLevel": _byte_level,
    "CharDelimiterSplit": lambda stage: [_keeping(re.compile(f"[^{re.escape(stage.character('delimiter'))}]+"))],
    "Digits": _digits,
    "FixedLength": _fixed_length,
    "Metaspace": lambda stage: [_Metaspace(stage)],
    "Punctuation": _punctuation,
    "Split": _split,
    "UnicodeScripts": lambda _: [_by_script],
    "Whitespace": lambda _: [_keeping_classes("[<word>]+|[^<word><whitespace>]+")],
    "WhitespaceSplit": lambda _: [_keeping_classes("[^<whitespace>]+")],
}


class PreTokenizer:
    def __init__(self, file: Fields) -> None:
        self._steps = file.stages("pre_tokenizer", "pretokenizers", _BUILDERS, {})
        self.needs_lead = any(isinstance(step, _Metaspace) and step.scheme == "first" for step in self._steps)
        # A last step that only spells bytes is left to the caller, who does it once for each distinct word.
        self.defers_byte_mapping = self._steps[-1:] == [_SPELL_BYTES]
        if self.defers_byte_mapping:
            self._steps.pop()

    def split(self, text: str) -> list[str]:
        words = [text]
        for step in self._steps:
            words = step(words[0]) if len(words) == 1 else [piece for word in words for piece in step(word)]
        return words
