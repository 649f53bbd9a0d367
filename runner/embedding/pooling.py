"""From the last layer's state of each token to one vector, as sentence-transformers does it."""

import math
from collections.abc import Callable, Sequence

import numpy as np


def _weighted_mean(states: np.ndarray, first: int) -> np.ndarray:
    """A token weighs as much as its place in the text, counted from 1."""
    weights = np.arange(first + 1, first + len(states) + 1, dtype=np.float32)
    return np.einsum("t,td->d", weights, states) / weights.sum()  # `@` would wake the threads of BLAS


# Each takes the states [tokens, width] that are pooled, and the place of the first of them.
_MODES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: np.add.reduce(states) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: np.add.reduce(states) / math.sqrt(len(states)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}


def pool(states: np.ndarray, modes: Sequence[str], skipped: int, out: np.ndarray) -> None:
    """Fill `out`, which is [modes, width]. The first `skipped` tokens are left out, but never the last one."""
    first = min(skipped, len(states) - 1)
    for index, mode in enumerate(modes):
        out[index] = _MODES[mode](states[first:], first)


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
