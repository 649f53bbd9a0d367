"""Unicode as the reference knows it. scripts/generate_unicode_tables.py writes the tables."""

import json
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import regex

Form = Literal["NFC", "NFD", "NFKC", "NFKD"]


@cache
def table(name: str) -> Any:
    return _tables()[name]


@cache
def _tables() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("unicode_tables.json").read_bytes())


def _ranges(name: str) -> Iterable[tuple[int, int]]:
    return zip(table(name)[::2], table(name)[1::2], strict=True)


def members(name: str, for_ascii: bool = False) -> str:
    """A table's characters, to go between the brackets of a pattern. `for_ascii` may leave out any others."""
    ranges = list(_ranges(name))
    if for_ascii:
        ranges = [each for each in ranges if each[0] < 128] or ranges[:1]
    return "".join(f"{re.escape(chr(first))}-{re.escape(chr(last))}" for first, last in ranges)


@cache
def pattern(template: str, for_ascii: bool = False) -> re.Pattern[str]:
    """Compile a pattern in which `<name>` stands for a table's characters.

    These use `re`, which looks a large class up in a bitmap where `regex` tries its ranges one by one. So does `re`
    with the ranges past U+FFFF, which makes a pattern `for_ascii` text several times as fast.
    """
    return re.compile(re.sub(r"<(\w+)>", lambda match: members(match[1], for_ascii), template))


@cache
def whitespace() -> str:
    return "".join(chr(code) for first, last in _ranges("whitespace") for code in range(first, last + 1))


def contains(name: str, character: str) -> bool:
    bounds, code = table(name), ord(character)
    index = bisect_right(bounds, code)
    return index % 2 == 1 or index > 0 and bounds[index - 1] == code


def script(character: str) -> int:
    """A number for the character's script; 0 if it goes with any."""
    return table("script_numbers")[bisect_right(table("script_starts"), ord(character)) - 1]


@cache
def _lowercase() -> dict[int, str]:
    return str.maketrans(table("lowercase"))


def lowercase(text: str) -> str:
    """Character by character: no final sigma."""
    return text.lower() if text.isascii() else text.translate(_lowercase())


def normalize(form: Form, text: str) -> str:
    """Unicode never changes how a character normalizes, so Python is right on all that the reference knows."""
    if unicodedata.is_normalized(form, text):
        return text
    decomposed: Form = "NFKD" if "K" in form else "NFD"

    def sort_marks(run: re.Match[str]) -> str:
        marks = "".join(unicodedata.normalize(decomposed, mark) for mark in run[0])
        runs = groupby(marks, lambda mark: unicodedata.combining(mark) > 0)  # a few are marks only in the K forms
        return "".join(mark for _, group in runs for mark in sorted(group, key=unicodedata.combining))

    text = pattern("[<reordering>]{64,}").sub(sort_marks, text)  # Python's own sort of marks is quadratic
    return pattern("[\0-\x7f<normalizing>]+").sub(lambda run: unicodedata.normalize(form, run[0]), text)


def may_be_disputed(text: str) -> bool:
    """Whether `regex` might put a character of the text in other classes than the reference does."""
    if text.isascii():
        return False
    return any(map(_may_be_disputed, set(pattern("[\0-\x7f]+").sub("", text))))


@lru_cache(maxsize=16384)
def _may_be_disputed(character: str) -> bool:
    return character in table("stand_ins") or not contains("assigned", character)


@cache
def disputed() -> dict[str, str]:
    """Sets of characters, each under a stand-in that `regex` classes as the reference classes them."""
    codes: list[int] = []
    bounds = table("assigned")
    for last, first in zip(bounds[1::2], bounds[2::2], strict=False):
        codes.extend(range(last + 1, first))
    unassigned = "".join(map(chr, codes))
    newer = [ord(character) for character in regex.findall(r"[^\p{Cn}\p{Cs}]", unassigned)]
    known = set(newer)
    firsts = [code for code in newer if code - 1 not in known]
    lasts = [code for code in newer if code + 1 not in known]
    spans = "".join(f"{chr(first)}-{chr(last)}" for first, last in zip(firsts, lasts, strict=True))
    sets = {"\U000dfffd": spans} if spans else {}  # that plane is empty
    for moved, stand_in in table("stand_ins").items():
        sets[stand_in] = sets.get(stand_in, "") + moved
    return sets


@lru_cache(maxsize=16384)
def _grapheme_stand_in(character: str) -> str:
    extends = contains("extending", character)
    if extends == bool(regex.fullmatch(r"\X", "a" + character)):
        return character
    return "\u0300" if extends else "a"


def graphemes(text: str) -> Iterable[str]:
    stand_ins = {ord(c): stand_in for c in set(text) if (stand_in := _grapheme_stand_in(c)) != c}
    if not stand_ins:
        return regex.findall(r"\X", text)
    return (text[match.start() : match.end()] for match in regex.finditer(r"\X", text.translate(stand_ins)))
