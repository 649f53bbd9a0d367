"""What reading and quantizing both know of how weights are stored."""

import numpy as np

GROUP = 32  # columns that share a scale at 4 bits


def from_bf16(bits: np.ndarray) -> np.ndarray:
    """numpy has no bf16, so such numbers are kept as their bits, in a uint16."""
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def to_bf16(values: np.ndarray) -> np.ndarray:
    return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
