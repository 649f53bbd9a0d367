"""Write tokenizer/unicode_tables.json by asking the `tokenizers` library about every code point.

Its stages draw on four different versions of Unicode, none of them Python's. Run this (about a minute) after
moving to another version of it.
"""

import json
import struct
import unicodedata
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path

import regex
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

OUTPUT = Path(__file__).resolve().parent.parent / "tokenizer" / "unicode_tables.json"
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp Cc Cf Co"


def ranges(characters: Iterable[str]) -> list[int]:
    """The characters as [first, last, first, last, ...]."""
    bounds: list[int] = []
    for code in sorted(map(ord, characters)):
        if bounds and bounds[-1] == code - 1:
            bounds[-1] = code
        else:
            bounds += [code, code]
    return bounds


def where(test: Callable[[str], object]) -> list[int]:
    return ranges(filter(test, CHARACTERS))


def matching(pattern: str) -> set[str]:
    """The characters in a class of the reference's regular expressions."""
    others = normalizers.Replace(Regex(f"[^{pattern}]+"), "")
    return set(others.normalize_str("".join(CHARACTERS)))


def stand_ins() -> dict[str, str]:
    """For each character that has since moved to another category, the next one that is still in its old one."""
    found = {}
    for category in CATEGORIES.split():
        members = sorted(matching(rf"\p{{{category}}}"))
        still = regex.compile(rf"\p{{{category}}}").match
        for moved in (character for character in members if not still(character)):
            found[moved] = next(other for other in members if other > moved and still(other))
    return found


def case_folds() -> dict[str, str]:
    """The characters that match each other under (?i), by the text that they all fold to."""
    lower = normalizers.Lowercase().normalize_str
    groups: dict[str, str] = {}
    for character in matching(r"\p{Cased}"):
        fold = lower(character).casefold()
        if fold != character and not normalizers.Replace(Regex(f"(?i){fold}"), "").normalize_str(character):
            groups[fold] = groups.get(fold, fold if len(fold) == 1 else "") + character
    return {fold: "".join(sorted(groups[fold])) for fold in sorted(groups)}


def normalization_tables() -> dict[str, list[int]]:
    nfd, nfkd = normalizers.NFD().normalize_str, normalizers.NFKD().normalize_str
    # A character has a combining class if it changes places with a mark of the highest or the lowest class.
    marks = {c for c in CHARACTERS if nfd(c) == c and nfd(f"\u0345{c}\u0334") != f"\u0345{c}\u0334"}
    marks = {c for c in marks if nfd(f"\u0345{c}") != f"\u0345{c}" or nfd(f"{c}\u0334") != f"{c}\u0334"}
    decomposed = {c: nfkd(c) for c in CHARACTERS if nfkd(c) != c}
    parts = {part for c in decomposed for part in nfd(c)}
    assert all(unicodedata.normalize("NFKD", c) == result for c, result in decomposed.items())
    return {
        "normalizing": ranges(marks | parts | decomposed.keys()),
        "reordering": ranges(marks | {c for c, result in decomposed.items() if marks.issuperset(result)}),
    }


def extending() -> list[int]:
    """The characters that join the grapheme before them, which Precompiled then replaces as a whole."""
    units = [0] * 512  # a double-array trie whose only key is "A"; its value is the empty string
    units[0] = 256 << 10
    units[256 ^ 0x41] = 0x41 | 1 << 8 | (0x141 ^ 0x080) << 10
    units[0x080] = 1 << 31
    charsmap = struct.pack("<513I", 4 * len(units), *units) + b"\0"
    normalize = normalizers.Precompiled(charsmap).normalize_str
    return where(lambda c: normalize(f"-A{c}") == "-" and c != "A")


def scripts() -> dict[str, list[int]]:
    """Where each run of one script starts, and a number for that script: 0 goes with any other."""
    split = pre_tokenizers.UnicodeScripts().pre_tokenize_str
    examples: list[str] = []

    def number(character: str) -> int:
        if not split(character):
            return 0
        for index in reversed(range(len(examples))):
            if len(split(examples[index] + character)) == 1:
                return index + 1
        examples.append(character)
        return len(examples)

    runs = [(ord(next(run)), script) for script, run in groupby(CHARACTERS, number)]
    return {"script_starts": [start for start, _ in runs], "script_numbers": [script for _, script in runs]}


def bert(**on: bool) -> Callable[[str], str]:
    off = dict.fromkeys(["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"], False)
    return normalizers.BertNormalizer(**off | on).normalize_str


def isolated_by(stage: pre_tokenizers.PreTokenizer) -> list[int]:
    return where(lambda c: len(stage.pre_tokenize_str(f"a{c}a")) == 3)


def main() -> None:
    lower, nfd = normalizers.Lowercase().normalize_str, normalizers.NFD().normalize_str
    strip_marks, nmt = normalizers.StripAccents().normalize_str, normalizers.Nmt().normalize_str
    clean, pad, strip_accents = bert(clean_text=True), bert(handle_chinese_chars=True), bert(strip_accents=True)
    words, spaces = pre_tokenizers.Whitespace().pre_tokenize_str, pre_tokenizers.WhitespaceSplit().pre_tokenize_str
    tables = {
        "reference": f"tokenizers {tokenizers.__version__}",
        "assigned": ranges(matching(r"\P{Cn}")),
        "stand_ins": stand_ins(),
        "case_folds": case_folds(),
        "pictographic": ranges(matching(r"\p{Extended_Pictographic}")),
        "whitespace": where(lambda c: not spaces(c)),
        "word": where(lambda c: len(words(f"a{c}a")) == 1),
        "numeric": isolated_by(pre_tokenizers.Digits()),
        "punctuation": isolated_by(pre_tokenizers.Punctuation()),
        "mark": where(lambda c: not strip_marks(c)),
        "bert_removed": where(lambda c: not clean(c)),
        "bert_chinese": where(lambda c: pad(c) != c),
        "bert_accent": where(lambda c: nfd(c) == c and not strip_accents(c)),
        "nmt_removed": where(lambda c: not nmt(c)),
        "nmt_space": where(lambda c: nmt(c) == " "),
        "lowercase": {c: lower(c) for c in CHARACTERS if lower(c) != c},
        "extending": extending(),
        **normalization_tables(),
        **scripts(),
    }
    lines = [f'"{name}": {json.dumps(table, separators=(",", ":"))}' for name, table in tables.items()]
    OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="ascii")


if __name__ == "__main__":
    main()
