"""The desktop's greedy answer, with the near-ties at which another runner may rightly part from it."""

from dataclasses import dataclass

import numpy as np

from runner.generation import Session
from runner.generation.task import PlacedTiles
from runner.inspection.model import InspectedModel
from runner.inspection.quantization import is_float32

# How far two right implementations' logits may be apart, in standard deviations of those logits. In float32 only the
# order of sums differs; with 8-bit activations or 16-bit floats that order also moves values across rounding steps.
_FLOAT32_NOISE, _ROUNDED_NOISE = 0.002, 0.15


@dataclass(frozen=True)
class GreedyChoice:
    token: int
    rivals: list[int]  # those within the noise of it


def noise_of(subject: InspectedModel) -> float:
    return _FLOAT32_NOISE if is_float32(subject) else _ROUNDED_NOISE


def _step(logits: np.ndarray, noise: float) -> GreedyChoice:
    best = int(logits.argmax())
    close = np.flatnonzero(logits >= logits[best] - noise * logits[np.isfinite(logits)].std())
    return GreedyChoice(best, [token for token in close.tolist() if token != best])


def greedy(
    subject: InspectedModel, session: Session, ids: list[int], max_tokens: int, tiles: PlacedTiles = ()
) -> list[GreedyChoice]:
    """The desktop's answer, with its stop token if it reaches one."""
    noise, stop_ids, size = noise_of(subject), subject.stop_ids, subject.vocabulary.tokenizer.vocab_size
    steps: list[GreedyChoice] = []
    while len(steps) < min(max_tokens, session.context - len(ids)) and not (steps and steps[-1].token in stop_ids):
        logits = session.logits([*ids, *(step.token for step in steps)], reuse=bool(steps), tiles=tiles)
        steps.append(_step(logits[:size], noise))
    return steps
