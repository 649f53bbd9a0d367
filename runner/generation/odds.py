"""What a guess is worth: how often such guesses have come true, and what checking one costs."""

from collections.abc import Sequence

LONGEST_GUESS = 7  # with the token before it, the longest call that streams the weights as a single step does
_ROW_STEPS = 0.2  # what one more token adds to a call, in single steps: 0.1 to 0.3 by the CPU


def token_cost(steps: float, replies: int) -> float:
    """Work of so many single steps, in tokens. Tokens are cheaper where several replies share each step."""
    return steps * replies / (1 + _ROW_STEPS * (replies - 1))


def row_cost(replies: int) -> float:
    """Checking one guessed token, in tokens. A guess must be likelier than this to be right."""
    return token_cost(_ROW_STEPS, replies)


class Odds:
    """How often guesses of each kind have come true in this reply. Recent ones count most."""

    _MEMORY = 0.9
    _PRIOR_WEIGHT = 3.0

    def __init__(self, priors: Sequence[float]) -> None:
        self._right = [self._PRIOR_WEIGHT * prior for prior in priors]
        self._seen = [self._PRIOR_WEIGHT] * len(priors)

    def observe(self, kind: int, was_right: bool) -> None:
        self._right[kind] = self._MEMORY * self._right[kind] + was_right
        self._seen[kind] = self._MEMORY * self._seen[kind] + 1

    def chance(self, kind: int) -> float:
        return self._right[kind] / self._seen[kind]
