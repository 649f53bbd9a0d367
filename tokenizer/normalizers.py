"""The first stage: text to text."""

import re
from collections.abc import Callable
from functools import cache, lru_cache, partial

from tokenizer import byte_level, unicode
from tokenizer.charsmap import CharsMap
from tokenizer.fields import Fields, checked
from tokenizer.leading import Leading, cut, keeping_lead, lead_of, with_lead
from tokenizer.patterns import read_pattern

Normalizer = Callable[[str], str]


def _substitute(template: str, replacement: str) -> Normalizer:
    return keeping_lead(lambda text: unicode.pattern(template, text.isascii()).sub(replacement, text))


def _form(form: unicode.Form) -> Normalizer:
    return keeping_lead(partial(unicode.normalize, form))


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _chained(steps: list[Normalizer]) -> Normalizer:
    def normalize(text: str) -> str:
        for step in steps:
            text = step(text)
        return text

    return steps[0] if len(steps) == 1 else normalize


def _bert(stage: Fields) -> list[Normalizer]:
    lowercase = stage.get("lowercase", bool)
    steps = []
    if stage.get("clean_text", bool):
        steps += [_substitute("[<bert_removed>]+", ""), _substitute("[<whitespace>]", " ")]
    if stage.get("handle_chinese_chars", bool):
        steps.append(_substitute("[<bert_chinese>]", r" \g<0> "))
    if stage.get("strip_accents", bool, lowercase):
        steps += [_form("NFD"), _substitute("[<bert_accent>]+", "")]
    if lowercase:
        steps.append(keeping_lead(unicode.lowercase))
    every_step, for_plain = _chained(steps), _chained(steps[-1:] if lowercase else [])
    return [lambda text: for_plain(text) if _is_plain(text) else every_step(text)]


def _strip(stage: Fields) -> list[Normalizer]:
    left, right = stage.get("strip_left", bool), stage.get("strip_right", bool)

    def strip(text: str) -> str:
        start = len(text) - len(text.lstrip(unicode.whitespace())) if left else 0
        return cut(text, start, len(text.rstrip(unicode.whitespace()) if right else text))

    return [strip]


def _replace(stage: Fields) -> list[Normalizer]:
    pattern, content = read_pattern(stage), stage.get("content", str)

    def replace(text: str) -> str:
        result = pattern.replace(text, content)
        if not isinstance(text, Leading):
            return result
        lead = text.lead
        for start, end in pattern.spans(text):  # a replacement stems from the last character that it replaces
            if end <= text.lead:
                lead += len(content) - (end - start)
            elif start < text.lead:
                lead -= text.lead - start
        return with_lead(result, lead)

    return [replace]


def _prepend(stage: Fields) -> list[Normalizer]:
    prefix = stage.get("prepend", str)
    return [keeping_lead(lambda text: text and prefix + text)]


def _precompiled(stage: Fields) -> list[Normalizer]:
    rules = CharsMap(stage)

    @lru_cache(maxsize=16384)
    def shortest_rule(text: str) -> str | None:
        return next((replacement for _, replacement in rules.matches(text.encode())), None)

    def rewrite(grapheme: str) -> str:
        # As in the reference, a rule for the start of a short grapheme replaces all of it.
        if len(grapheme.encode()) < 6 and (whole := shortest_rule(grapheme)) is not None:
            return whole
        return "".join(c if (rule := shortest_rule(c)) is None else rule for c in grapheme)

    rewrite_one = lru_cache(maxsize=16384)(rewrite)  # longer graphemes are rare, and have no bound

    @cache
    def keeps_plain() -> bool:
        return all(shortest_rule(chr(code)) is None for code in range(ord(" "), ord("~") + 1))

    def rewrite_all(text: str) -> str:
        if _is_plain(text) and keeps_plain():
            return text[:]
        graphemes = list(unicode.graphemes(text))
        rewritten = {each: (rewrite_one if len(each) == 1 else rewrite)(each) for each in set(graphemes)}
        return "".join(map(rewritten.__getitem__, graphemes))

    def normalize(text: str) -> str:
        lead = lead_of(text)  # the reference loses count of what it removes at the start
        return with_lead(rewrite_all(text), lead and max(len(rewrite_all(text[:lead])), 1))

    return [normalize]


def _sentencepiece(stage: Fields) -> list[Normalizer]:
    """The normalizer of a SentencePiece model. Unlike Precompiled, it applies the longest rule at each place."""
    rules = CharsMap(stage) if stage.has("precompiled_charsmap") else None
    symbols = [checked(symbol, str, stage.at("user_defined")).encode() for symbol in stage.get("user_defined", list)]
    kept = b"|".join(map(re.escape, sorted(filter(None, symbols), key=len, reverse=True))) or b"(?!)"
    squeeze, dummy = stage.get("remove_extra_whitespaces", bool), stage.get("add_dummy_prefix", bool)
    space, at_end = stage.character("space"), stage.get("treat_whitespace_as_suffix", bool)

    def rewrite(data: bytes) -> str:
        unit = re.compile(b"(%b)|.[\x80-\xbf]*" % kept, re.DOTALL)  # a symbol that no rule may touch, or a character
        pieces, position, after_space = [], 0, True
        while match := unit.match(data, position):
            applicable = list(rules.matches(data, position)) if rules and not match[1] else []
            position, piece = applicable[-1] if applicable else (match.end(), match[0].decode(errors="replace"))
            if piece := piece.lstrip(" ") if squeeze and after_space else piece:
                pieces.append(piece)
                after_space = piece.endswith(" ")
        return "".join(pieces)

    def normalize(text: str) -> str:
        text = rewrite(text.encode()) if rules or squeeze else text
        if not text:
            return text
        text = (" " * (dummy and not at_end) + text).replace(" ", space)
        return (text.rstrip(space) if squeeze else text) + space * (dummy and at_end)

    return [keeping_lead(normalize)]


_BUILDERS: dict[str, Callable[[Fields], list[Normalizer]]] = {
    "Bert": _bert,
    "BertNormalizer": _bert,
    "ByteLevel": lambda _: [keeping_lead(byte_level.to_alphabet)],
    "Lowercase": lambda _: [keeping_lead(unicode.lowercase)],
    "NFC": lambda _: [_form("NFC")],
    "NFD": lambda _: [_form("NFD")],
    "NFKC": lambda _: [_form("NFKC")],
    "NFKD": lambda _: [_form("NFKD")],
    "Nmt": lambda _: [_substitute("[<nmt_removed>]+", ""), _substitute("[<nmt_space>]", " ")],
    "Precompiled": _precompiled,
    "Prepend": _prepend,
    "Replace": _replace,
    "SentencePiece": _sentencepiece,
    "Strip": _strip,
    "StripAccents": lambda _: [_substitute("[<mark>]+", "")],
}
_UNTYPED = {
    "clean_text": "BertNormalizer",
    "strip_left": "Strip",
    "precompiled_charsmap": "Precompiled",
    "pattern": "Replace",
    "prepend": "Prepend",
}


def build_normalizer(file: Fields) -> Normalizer:
    return _chained(file.stages("normalizer", "normalizers", _BUILDERS, _UNTYPED))
