"""Run the fp32 model over a short text, one block at a time, to see what each matrix is multiplied by."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from runner.exporter.network.blocks.attention import Attention
from runner.exporter.network.blocks.block import Block
from runner.exporter.network.parameters import Linear
from runner.exporter.quantizing.evaluator import Evaluator
from runner.exporter.reading.checkpoint import Checkpoint
from tokenizer import Tokenizer

TEXT = Path(__file__).with_name("calibration.txt")
SHORT_SAMPLE = 256  # tokens: all that a default export runs
SEQUENCE = 512  # tokens
MAX_SEQUENCES = 16
# Every later token attends to the first, so errors in its key and value add up rather than average out.
FIRST_TOKEN_GAIN = 5


def short_sample(tokenizer: Tokenizer | None, vocab_size: int) -> np.ndarray:
    """[1, tokens]: enough to see which channels are large, which depends little on the text."""
    if tokenizer is None:
        return np.random.default_rng(0).integers(vocab_size, size=(1, SHORT_SAMPLE))
    ids = _encode(tokenizer, TEXT.read_text(encoding="utf-8")[: 8 * SHORT_SAMPLE])
    return np.minimum([ids[:SHORT_SAMPLE]], vocab_size - 1)


def long_sample(tokenizer: Tokenizer, vocab_size: int, own: Iterable[list[int]] = ()) -> np.ndarray:
    """[sequences, tokens], for `--calibrate`: the user's `own` chats or texts, and then ours if there is room."""
    ours = _encode(tokenizer, TEXT.read_text(encoding="utf-8"))
    sequences = list(islice(_pack(chain(own, [ours]), tokenizer.encode("")[:1]), MAX_SEQUENCES))
    return np.minimum(sequences or [ours], vocab_size - 1)


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """As a prompt would be, with the tokenizer's BOS if it adds one."""
    return tokenizer.encode("")[:1] + tokenizer.encode(text, add_special_tokens=False) or [0]


def _pack(texts: Iterable[list[int]], opening: list[int]) -> Iterator[list[int]]:
    """End to end. A short remainder is dropped, so that most sequences start where a chat does, as they will in use."""
    ids: list[int] = []
    for text in texts:
        ids += text
        while len(ids) >= SEQUENCE:
            yield ids[:SEQUENCE]
            ids = opening + ids[SEQUENCE:] if len(ids) > 1.25 * SEQUENCE else []


class Calibration(Evaluator):
    """What only a decoder needs."""

    _checkpoint: Checkpoint

    def run(self, block: Block, layer: int) -> dict[Linear, np.ndarray]:
        inputs = super().run(block, layer)
        if isinstance(block, Attention) and block.key:
            inputs[block.key][:: len(self._positions)] *= FIRST_TOKEN_GAIN
        return inputs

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
