"""Prompt lookup: guess that a reply goes on as the same words went on before, and check the guess in one call."""

from collections.abc import Sequence

LONGEST_GUESS = 7  # with the token before it, the longest call that streams the weights as a single step does
_KEY = 3  # tokens that must repeat before a guess is considered
_LONGEST_MATCH = 12


class Lookup:
    """Guesses the next tokens of a sequence from an earlier place where its end occurs."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], list[int]] = {}  # `_KEY` tokens -> the places that follow them
        self._indexed = _KEY

    def guess(self, ids: list[int], count: int) -> tuple[list[int], int]:
        """Up to `count` tokens, and how many tokens before them match. `ids` may only grow between calls."""
        for place in range(self._indexed, len(ids)):
            self._after.setdefault(tuple(ids[place - _KEY : place]), []).append(place)
        self._indexed = max(self._indexed, len(ids))
        places = self._after.get(tuple(ids[-_KEY:]))
        if not places:
            return [], 0
        matched, place = max((_match_length(ids, place), place) for place in places[-16:])
        period = len(ids) - place  # a guess that reaches the end goes round again
        return [ids[place + ahead % period] for ahead in range(count)], matched


def _match_length(ids: list[int], place: int) -> int:
    length = _KEY
    while length < min(place, _LONGEST_MATCH) and ids[place - length - 1] == ids[-length - 1]:
        length += 1
    return length


class Speculator:
    """Guesses for one reply, as far as that has been paying."""

    def __init__(self) -> None:
        self._lookup = Lookup()
        self._odds = Odds()
        self._guess: list[int] = []
        self._matched = 0

    def observe(self, ids: list[int]) -> None:
        """Called with each new token at the end of `ids`."""
        self._odds.observe(ids[-1])
        self._guess, self._matched = self._lookup.guess(ids, LONGEST_GUESS)
        self._odds.expect(self._guess[:1], self._matched)

    def guess(self, limit: int) -> list[int]:
        return self._guess[: min(limit, self._odds.worthwhile(self._matched))]


class Odds:
    """How often guesses come true in this reply, by the length of their match.

    Every step's guess is scored whether or not it was checked, so learning costs no model time.
    """

    _ROW_COST = 0.3  # of one more token in a call, in single steps: 0.2 to 0.4 by the CPU and the threads
    _MEMORY = 0.9

    def __init__(self) -> None:
        # Before any evidence: a short match is a coin's toss, and a long one is likely to go on.
        self._right = {band: 3 * prior for band, prior in enumerate((0.35, 0.55, 0.75, 0.9))}
        self._seen = dict.fromkeys(self._right, 3.0)
        self._expected: tuple[int, int] | None = None

    def expect(self, guess: Sequence[int], matched: int) -> None:
        self._expected = (guess[0], _band(matched)) if guess else None

    def observe(self, token: int) -> None:
        if self._expected:
            guess, band = self._expected
            self._right[band] = self._MEMORY * self._right[band] + (guess == token)
            self._seen[band] = self._MEMORY * self._seen[band] + 1

    def worthwhile(self, matched: int) -> int:
        """How many tokens to guess: each while the chance that it and all before it are right beats its cost."""
        chance, count = 1.0, 0
        while matched and count < LONGEST_GUESS:
            band = _band(matched + count)
            chance *= self._right[band] / self._seen[band]
            if chance <= self._ROW_COST:
                break
            count += 1
        return count


def _band(matched: int) -> int:
    return min(matched, _LONGEST_MATCH) // _KEY - 1
