"""Rotary positions (RoPE)."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each rotated pair
    head_dim: int
    max_context: int
    limit_setting: str = "max_position_embeddings"  # what to name when a longer context is asked for
    amplitude: float = 1.0

    def rates(self) -> np.ndarray:
        """Radians a position for each column. The first half's are negative, which gives its sines their sign."""
        frequencies = np.array(self.frequencies, np.float32)
        return np.hstack([-frequencies, frequencies, np.zeros(self.head_dim - 2 * len(frequencies), np.float32)])

    def amplitudes(self) -> np.ndarray:
        """What each column's cos and sin are multiplied by. A column that is not rotated stays as it is."""
        return np.where(np.arange(self.head_dim) < 2 * len(self.frequencies), self.amplitude, 1).astype(np.float32)

    def tables(self, positions: np.ndarray) -> list[np.ndarray]:
        """cos and sin, [1, positions, 1, head_dim], for `x * cos + swap_halves(x) * sin`."""
        angles = np.outer(positions.astype(np.float32), self.rates())[None, :, None]
        return [self.amplitudes() * function(angles) for function in (np.cos, np.sin)]
