"""Runs a model in fp32 with numpy, one block at a time, and notes what each matrix is multiplied by."""

from collections.abc import Callable, Sequence

import numpy as np

from runner.errors import ModelError
from runner.exporter.blocks.attention import Attention
from runner.exporter.blocks.block import Block
from runner.exporter.checkpoint import StoredModel
from runner.exporter.network import Network
from runner.exporter.ops import Lookback, Ops
from runner.exporter.parameters import Embedding, Linear, Vector
from runner.exporter.rope import Rope
from runner.exporter.tensors import row_blocks

MATMUL_BLOCK = 2**21  # weights

OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Subtract": np.subtract,
    "Multiply": np.multiply,
    "Div": np.divide,
    "Maximum": np.maximum,
    "Negate": np.negative,
    "Abs": np.abs,
    "Floor": np.floor,
    "Exp": np.exp,
    "Log": np.log,
    "Square": np.square,
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    # numpy has no erf. This is within 5e-4, which is enough to see how large each channel is.
    "Gelu": lambda x: x * (0.5 + 0.5 * np.tanh(x * (0.7978846 + 0.0356774 * x * x))),
    "ReciprocalSquareRoot": lambda x: 1 / np.sqrt(x),
}


class Evaluator(Ops[np.ndarray]):
    def __init__(self, checkpoint: StoredModel[Network], sample: np.ndarray) -> None:
        """`sample` is ids, [sequences, tokens], or a vision encoder's pixels."""
        self._checkpoint, model = checkpoint, checkpoint.model
        self._tokens = self.pixels = sample
        self._vectors = checkpoint.vectors()
        self._positions = np.arange(sample.shape[1])
        self._inputs: dict[Linear, np.ndarray] = {}
        self._looked_up: dict[Embedding, np.ndarray] = {}
        # The keys and values that later layers read again.
        self._shared: dict[str, Sequence[np.ndarray]] = {
            block.lookback.cache: () for block in model.blocks() if isinstance(block, Attention) and not block.key
        }
        self._x = model.embed(self)

    def run(self, block: Block, layer: int) -> dict[Linear, np.ndarray]:
        """Advance through the next block. Returns the [tokens, columns] input of each of its matrices."""
        self._inputs = {}
        with np.errstate(all="ignore"):
            self._x = block.forward(self, self._x)
            if not np.isfinite(self.mean(np.square(self._x))).all():
                raise ModelError(
                    f"{self._checkpoint.config.name}: the activations overflow in layer {layer}. "
                    "Use an undamaged checkpoint."
                )
        return self._inputs

    def finish(self) -> dict[Linear, np.ndarray]:
        """The inputs of the matrices that follow the last block."""
        self._inputs = {}
        self._checkpoint.model.result(self, self._x)
        return self._inputs

    def op(self, name: str, *inputs: np.ndarray) -> np.ndarray:
        return OPERATIONS[name](*inputs)

    def vector(self, vector: Vector) -> np.ndarray:
        return self._vectors[vector]

    def number(self, value: float) -> np.ndarray:
        return np.array([value], np.float32)

    def look_up(self, table: Embedding) -> np.ndarray:
        if table not in self._looked_up:
            tensor = self._checkpoint.weight(table)
            rows = np.concatenate([tensor.read(token, token + 1) for token in self._tokens.ravel().tolist()])
            self._looked_up[table] = rows.reshape(*self._tokens.shape, -1)
        return self._looked_up[table]

    def by_position(self, table: Vector) -> np.ndarray:
        return self._vectors[table][self._positions]

    def positions(self) -> np.ndarray:
        return self._positions.astype(np.float32).reshape(1, -1, 1, 1)

    def rotations(self, rope: Rope) -> list[np.ndarray]:
        return rope.tables(self._positions)

    def project(self, x: np.ndarray, *matrices: Linear) -> list[np.ndarray]:
        rows, results = x.reshape(-1, x.shape[-1]), []
        for matrix in matrices:
            self._inputs[matrix] = rows
            weight, bias = self._checkpoint.weight(matrix), self._checkpoint.bias(matrix)
            result = np.hstack([rows @ weight.read(*block).T for block in row_blocks(weight, MATMUL_BLOCK)])
            if bias is not None:
                result += bias
            results.append(result.reshape(*x.shape[:-1], -1))
        return results

    def mean(self, x: np.ndarray, plus: float = 0.0) -> np.ndarray:
        return x.mean(axis=-1, keepdims=True) + plus

    def reshape(self, x: np.ndarray, axes: int, tail: list[int]) -> np.ndarray:
        return x.reshape(*x.shape[:-axes], *tail)

    def rearrange(self, x: np.ndarray, ranges: Sequence[tuple[int, int]]) -> np.ndarray:
        return np.concatenate([x[..., start:stop] for start, stop in ranges], axis=-1)

    def regroup(self, x: np.ndarray, axes: list[int], order: list[int], width: int) -> np.ndarray:
        return x.reshape(axes).transpose(order).reshape(1, -1, width)

    def attend(self, q: np.ndarray, new: Sequence[np.ndarray], lookback: Lookback) -> np.ndarray:
        keys, values = new or self._shared[lookback.cache]
        if lookback.cache in self._shared:
            self._shared[lookback.cache] = keys, values
        return np.stack([_attend(*sequence, lookback) for sequence in zip(q, keys, values, strict=True)])

    def convolve(self, x: np.ndarray, taps: Vector, first_channel: int = 0) -> np.ndarray:
        weights = self._vectors[taps][:, first_channel : first_channel + x.shape[-1]]
        padded = np.pad(x, [(0, 0), (len(weights) - 1, 0), (0, 0)])
        return np.sum([padded[:, tap : tap + x.shape[1]] * row for tap, row in enumerate(weights)], axis=0)

    def delta_rule(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, decay: np.ndarray, beta: np.ndarray
    ) -> np.ndarray:
        return np.stack([_delta_rule(*sequence) for sequence in zip(q, k, v, decay, beta, strict=True)])


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray, lookback: Lookback) -> np.ndarray:
    (length, heads, head_dim), kv_heads = q.shape, k.shape[1]
    q, k, v = (part.swapaxes(0, 1).reshape(kv_heads, -1, length, head_dim) for part in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * (lookback.scale or head_dim**-0.5)
    if lookback.causal:
        distance = np.subtract.outer(np.arange(length), np.arange(length))
        scores = np.where((distance >= 0) & (distance < (lookback.window or length)), scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    attended = weights @ v / weights.sum(axis=-1, keepdims=True)
    return attended.reshape(heads, length, head_dim).swapaxes(0, 1)


def _delta_rule(q: np.ndarray, k: np.ndarray, v: np.ndarray, decay: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """One sequence, with all of its tokens' corrections found at once: they solve a triangular system."""
    q, k, v = (part.swapaxes(0, 1) for part in (q, k, v))
    total = np.cumsum(np.log(np.maximum(decay.T, 1e-30), dtype=np.float64), axis=1)
    # How much of token j's correction is left at token i.
    left = np.tril(np.exp(np.clip(total[:, :, None] - total[:, None], -40, 0))).astype(np.float32)
    recalled = np.tril(left * (k @ k.swapaxes(1, 2)), -1) * beta.T[:, :, None]
    corrections = v * beta.T[:, :, None]
    for token in range(1, len(decay)):
        corrections[:, token] -= (recalled[:, token, None, :token] @ corrections[:, :token])[:, 0]
    return (left * (q @ k.swapaxes(1, 2)) @ corrections).swapaxes(0, 1)
