"""Whether a speculative guess pays: how often such guesses have been accepted, and what checking one costs.

Costs are in tokens: 1 is the time that a reply takes for one token without speculation.
"""

from collections.abc import Sequence

LONGEST_GUESS = 7  # with the token before it, that is kFewTokens: the most that the kernels' decode path takes
_ROW_STEPS = 0.2  # what one more token adds to a call, in single steps: 0.1 to 0.3 by the CPU


def token_cost(steps: float, replies: int) -> float:
    """The cost of work that takes as long as `steps` one-token steps. It grows with the replies that share a step."""
    return steps * replies / (1 + _ROW_STEPS * (replies - 1))


def row_cost(replies: int) -> float:
    """The cost of checking one guessed token. A guess must be likelier than this to be right."""
    return token_cost(_ROW_STEPS, replies)


class AcceptanceRates:
    """How often guesses of each kind have been right in this reply: a moving average that starts at a prior."""

    _DECAY = 0.9
    _PRIOR_WEIGHT = 3.0

    def __init__(self, priors: Sequence[float]) -> None:
        self._right = [self._PRIOR_WEIGHT * prior for prior in priors]
        self._seen = [self._PRIOR_WEIGHT] * len(priors)

    def observe(self, kind: int, was_right: bool) -> None:
        self._right[kind] = self._DECAY * self._right[kind] + was_right
        self._seen[kind] = self._DECAY * self._seen[kind] + 1

    def chance(self, kind: int) -> float:
        return self._right[kind] / self._seen[kind]
