"""Case-insensitive matching, spelt out. `regex` has its own flag for it, but other rules (for Turkish i, and for ß)."""

from functools import cache

import regex

from tokenizer import unicode


@cache
def _folds() -> dict[str, str]:
    return {character: fold for fold, characters in unicode.table("case_folds").items() for character in characters}


def _spell(fold: str) -> str:
    """Each character of a fold in any case."""
    groups = (unicode.table("case_folds").get(character, character) for character in fold)
    return "".join(f"[{regex.escape(group)}]" for group in groups)


def _fold(text: str) -> str:
    return "".join(_folds().get(character, character) for character in text)


def any_case(text: str) -> str | None:
    """A pattern for a cased character, or for several that one can stand for (ss). None for any other text."""
    characters = unicode.table("case_folds").get(folded := _fold(text))
    if characters is None:
        return None
    return _spell(folded) if len(folded) == 1 else f"(?:[{characters}]|{_spell(folded)})"


def set_in_any_case(members: str, negated: bool) -> str:
    """A pattern for a set, given by what is between its brackets."""
    folds = sorted({_folds()[character] for character in regex.findall(f"(?V1)[{members}]", "".join(_folds()))})
    members = f"[{members}]" + "".join(unicode.table("case_folds")[fold] for fold in folds)
    if negated:
        return f"[^{members}]"
    return f"(?:{'|'.join([f'[{members}]', *(_spell(fold) for fold in folds if len(fold) > 1)])})"
