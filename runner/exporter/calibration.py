"""Run the fp32 model over a short text, one block at a time, to see what each matrix is multiplied by."""

from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import numpy as np

from runner.exporter.blocks.attention import Attention
from runner.exporter.checkpoint import Checkpoint
from runner.exporter.evaluator import Evaluator
from runner.exporter.parameters import Linear
from tokenizer import Tokenizer

TEXT = Path(__file__).with_name("calibration.txt")
SEQUENCE = 256  # tokens; a default export runs one sequence, a calibrated one the whole text
OWN_SEQUENCES = 32  # the most that are taken from the user's own data


def sample_tokens(
    tokenizer: Tokenizer | None, vocab_size: int, whole: bool, own: Iterable[list[int]] | None = None
) -> np.ndarray:
    """[sequences, SEQUENCE] ids. Each sequence opens as a prompt would, with the tokenizer's BOS if it adds one."""
    if own is not None:  # the user's, end to end
        ids = list(islice(chain.from_iterable(own), OWN_SEQUENCES * SEQUENCE))
        length = min(len(ids), SEQUENCE)
        return np.minimum(np.reshape(ids[: len(ids) // length * length], (-1, length)), vocab_size - 1)
    if tokenizer is None:  # which channels are large depends little on the text
        return np.random.default_rng(0).integers(vocab_size, size=(1, SEQUENCE))
    opening = tokenizer.encode("")[:1]
    text = TEXT.read_text(encoding="utf-8")[: None if whole else 8 * SEQUENCE]
    ids = tokenizer.encode(text, add_special_tokens=False) or [0]
    length = SEQUENCE - len(opening)
    count = max(1, len(ids) // length) if whole else 1
    sequences = [opening + ids[i * length : (i + 1) * length] for i in range(count)]
    return np.minimum(np.array(sequences), vocab_size - 1)


class Calibration(Evaluator):
    """What only a decoder needs."""

    _checkpoint: Checkpoint

    def queries_and_keys(self, block: Attention, context: int) -> list[np.ndarray]:
        """The next block's, as [tokens, heads, head_dim], rotated as if the tokens lay anywhere in the context."""
        in_order = self._positions
        self._positions = np.random.default_rng(0).integers(context, size=in_order.shape)
        with np.errstate(all="ignore"):
            q, (k, _), _ = block.project(self, self.norm(self._x, block.norm))
        self._positions = in_order
        return [np.concatenate(q), np.concatenate(k)]

    def head_input(self) -> dict[Linear, np.ndarray]:
        model = self._checkpoint.model
        return {model.head: self.norm(self._x, model.final_norm).reshape(-1, model.width)}
