"""Keeps the cost of byte-pair merging linear, by giving the merge loop only short inputs."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from tokenizer.models.chains import END
from tokenizer.models.vocabulary import Vocabulary

NO_MERGE = END  # a rank after all others
WINDOW = 48
_CUT = "\ud800"  # no valid text has it
_MOST_GLUED = 32

# Symbols to tokens. From the list of the symbols' positions, it deletes those at which no token starts.
Merge = Callable[[Any, list[int]], list[Any]]


def merge_in_windows(merge: Merge, symbols: Sequence[Any]) -> list[Any]:
    """The tokens of `merge(symbols)`, a window at a time. Slices of `symbols` must be hashable.

    Tokens are the encoding of their text exactly when each two neighbours are the encoding of theirs. So the last few
    tokens are merged again with the next window, and if the first of them comes out the same, all before it stand.
    """

    @lru_cache(maxsize=256)  # the windows of a run of spaces repeat
    def merge_window(window: Sequence[Any]) -> tuple[list[Any], list[int]]:
        positions = list(range(len(window)))
        return merge(window, positions), positions

    tokens: list[Any] = []
    starts: list[int] = []
    for end in range(WINDOW, len(symbols) + WINDOW, WINDOW):
        redone = 2
        while True:
            kept = max(len(tokens) - redone, 0)
            offset = starts[kept] if kept else 0
            new_tokens, new_starts = merge_window(symbols[offset:end])
            if not kept or new_tokens[0] == tokens[kept]:
                break
            redone *= 2
        tokens[kept:] = new_tokens
        starts[kept:] = [offset + start for start in new_starts]
    return tokens


def glued_to_space(vocabulary: Vocabulary) -> str:
    """The characters that come before a ▁ inside some token. After any other, text can be cut before a ▁."""
    return "".join(sorted(set(re.findall(f"▁(?<=([^{re.escape(vocabulary.separator)}])▁)", vocabulary.text))))


def word_cutter(glued: str) -> Callable[[str], list[str]] | None:
    """None if so many characters are glued that cutting would cost more than it saves."""
    repairs = [(character + _CUT, character) for character in glued]

    def cut(text: str) -> list[str]:
        marked = text.replace("▁", _CUT + "▁")
        for wrong, right in repairs:
            marked = marked.replace(wrong, right)
        return marked.removeprefix(_CUT).split(_CUT)

    return cut if len(glued) <= _MOST_GLUED else None
