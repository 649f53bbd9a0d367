"""Guesses how a reply goes on, so that one call can check several tokens.

Prompt lookup guesses that the same words follow as followed them before. A draft model guesses where that has little.
"""

from runner.generation.acceptance import LONGEST_GUESS, AcceptanceRates, row_cost
from runner.generation.draft import Drafter, DraftModel

_NGRAM = 3  # tokens that must repeat before a guess is considered
_LONGEST_MATCH = 12
_PRIORS = (0.35, 0.55, 0.75, 0.9)  # by the length of the match: a short one is right less than half of the time
_GOOD_LOOKUP = 4  # tokens; a guess this long costs nothing to make, and a draft could hardly do better


class Lookup:
    """Guesses the next tokens of a sequence from an earlier place where its end occurs."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], list[int]] = {}  # `_NGRAM` tokens -> the places that follow them
        self._indexed = _NGRAM

    def guess(self, ids: list[int], count: int) -> tuple[list[int], int]:
        """Up to `count` tokens, and how many tokens before them match. `ids` may only grow between calls."""
        for place in range(self._indexed, len(ids)):
            self._after.setdefault(tuple(ids[place - _NGRAM : place]), []).append(place)
        self._indexed = max(self._indexed, len(ids))
        places = self._after.get(tuple(ids[-_NGRAM:]))
        if not places:
            return [], 0
        matched, place = max((_match_length(ids, place), place) for place in places[-16:])
        period = len(ids) - place  # a guess that reaches the end goes round again
        return [ids[place + ahead % period] for ahead in range(count)], matched


def _match_length(ids: list[int], place: int) -> int:
    length = _NGRAM
    while length < min(place, _LONGEST_MATCH) and ids[place - length - 1] == ids[-length - 1]:
        length += 1
    return length


class Speculator:
    """Guesses for one reply, for as long as enough of its guesses are right."""

    def __init__(self, draft: DraftModel | None) -> None:
        self._lookup, self._rates = Lookup(), AcceptanceRates(_PRIORS)
        self._found: list[int] = []
        self._matched = 0
        self._drafter = draft and Drafter(draft)

    def observe(self, ids: list[int]) -> None:
        """Called with each new token at the end of `ids`. Every lookup is scored, so learning costs no model time."""
        if self._found:
            self._rates.observe(_match_kind(self._matched), self._found[0] == ids[-1])
        self._found, self._matched = self._lookup.guess(ids, LONGEST_GUESS)
        if self._drafter:
            self._drafter.observe(ids[-1])

    def guess(self, ids: list[int], limit: int, replies: int) -> list[int]:
        """`replies` is how many share the step."""
        found = self._found[: min(limit, self._worthwhile(row_cost(replies)))]
        if self._drafter and len(found) < _GOOD_LOOKUP:
            return self._drafter.guess(ids, limit, replies) or found
        return found

    def _worthwhile(self, cost: float) -> int:
        """How many tokens to guess: each while the chance that it and all before it are right beats its cost."""
        chance = 1.0
        for count in range(len(self._found)):
            chance *= self._rates.chance(_match_kind(self._matched + count))
            if chance <= cost:
                return count
        return len(self._found)


def _match_kind(matched: int) -> int:
    """An index into `_PRIORS`."""
    return min(matched, _LONGEST_MATCH) // _NGRAM - 1
