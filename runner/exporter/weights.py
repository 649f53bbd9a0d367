"""Convert a checkpoint's tensors and stream them into the file, layer by layer."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from runner.exporter.architectures import ATTENTION, MLP
from runner.exporter.calibration import Calibration
from runner.exporter.checkpoint import EMBEDDING, FINAL_NORM, HEAD, Checkpoint, layer_prefix
from runner.exporter.container import Container, Span
from runner.exporter.layers import read_vectors
from runner.exporter.plan import Constant
from runner.exporter.quantize import GROUP, from_bf16, quantize_q4, quantize_q4_with_feedback, quantize_q8
from runner.exporter.recipe import Recipe
from runner.exporter.rope import Rope
from runner.exporter.smoothing import Conditioning, balance_attention, condition_head, condition_layer
from runner.exporter.tensors import BLOCK, Tensor, read_all, row_blocks

FEEDBACK_BLOCK = 2**23  # weights; error feedback steps through columns, so it needs many rows at once
BLOCKS_AHEAD = 32  # bounds the memory that converted blocks take while they wait for the disk


class Matrix(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    data: Span
    scales: Span | None = None
    bias: Span | None = None


class RopeConstants(NamedTuple):
    rates: Constant
    amplitudes: Constant


class Balance(NamedTuple):
    """What prepares a layer's queries and keys for int8: see `balance_attention`."""

    query_scales: Constant
    key_means: Constant
    key_scales: Constant


@dataclass
class Weights:
    """Where everything lies in the file. Delegates read the matrices; the rest forms the constant segment."""

    matrices: dict[str, Matrix] = field(default_factory=dict)
    averagers: dict[int, Matrix] = field(default_factory=dict)  # by width
    embedding: list[Constant] = field(default_factory=list)  # the table, then its scales
    ropes: dict[Rope, RopeConstants] = field(default_factory=dict)
    balances: dict[int, Balance] = field(default_factory=dict)  # by layer, for an int8 cache
    constants: dict[str, Constant] = field(default_factory=dict)
    constant_segment: Span = Span(0, 0)
    constant_offsets: list[int] = field(default_factory=lambda: [0])  # entry 0 stands for "not a constant"


class WeightWriter:
    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        kinds: dict[str, str],
        container: Container,
        pool: Executor,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self._checkpoint, self._kinds, self._container, self._pool = checkpoint, kinds, container, pool
        self._recipe, self._weights = recipe, Weights()
        self._balances: dict[int, list[np.ndarray]] = {}
        self._vectors = read_vectors(checkpoint)
        self._progress, self._total = progress, checkpoint.parameters
        self._done = sum(tensor.shape[0] for tensor in checkpoint.tensors.values() if len(tensor.shape) == 1)

    def write(self, calibration: Calibration | None) -> Weights:
        """There must be a calibration if the weights or the cache are quantized."""
        checkpoint, model, matrices = self._checkpoint, self._checkpoint.model, self._weights.matrices
        for index in range(len(model.layers)):
            self._write_layer(index, calibration)

        head = Conditioning()
        if calibration and self._kinds[HEAD] != "fp32":
            head = condition_head(checkpoint, calibration.head_input())
        self._vectors[FINAL_NORM] /= head.columns
        if not checkpoint.tied:
            matrices[HEAD] = self._write_matrix(HEAD, head)
        for width in sorted({model.width, model.head_dim}):
            row, bias = self._write(np.full(width, 1 / width)), self._write(np.array([model.norm_eps]))
            self._weights.averagers[width] = Matrix("fp32", (1, width), row, bias=bias)

        # The constant segment is one run of bytes. A tied head points into it, at the embedding.
        start = self._container.tell()
        matrices[EMBEDDING] = self._write_matrix(EMBEDDING, head if checkpoint.tied else Conditioning())
        if checkpoint.tied:
            matrices[HEAD] = matrices[EMBEDDING]
            self._vectors[EMBEDDING] /= head.columns
        self._write_constants(start)
        return self._weights

    def _write_layer(self, index: int, calibration: Calibration | None) -> None:
        prefix = layer_prefix(index)
        conditionings = {prefix + name: Conditioning() for name in ATTENTION + MLP}
        if calibration:
            attention = calibration.queries_and_keys(index, self._recipe.context) if self._recipe.kv == "q8" else None
            inputs = calibration.run_layer(index)  # which refuses activations that overflow
            if attention:
                self._balances[index] = balance_attention(*attention)
            if self._kinds[HEAD] != "fp32":
                conditionings = condition_layer(self._checkpoint, index, inputs, self._recipe.calibrate)
        self._vectors[prefix + "input_layernorm"] /= conditionings[prefix + ATTENTION[0]].columns
        self._vectors[prefix + self._checkpoint.model.mlp_norm] /= conditionings[prefix + MLP[0]].columns
        for module, conditioning in conditionings.items():
            self._weights.matrices[module] = self._write_matrix(module, conditioning)

    def _write_matrix(self, module: str, conditioning: Conditioning) -> Matrix:
        tensor, kind = self._checkpoint.weight(module), self._kinds[module]
        blocks = row_blocks(tensor, FEEDBACK_BLOCK if kind == "q4" and conditioning.feedback else BLOCK)
        convert = functools.partial(_convert, tensor, kind, conditioning)
        scales: list[np.ndarray] = []

        def chunks() -> Iterator[np.ndarray]:
            for first in range(0, len(blocks), BLOCKS_AHEAD):
                for data, block_scales in self._pool.map(convert, blocks[first : first + BLOCKS_AHEAD]):
                    if block_scales is not None:
                        if (module, kind) == (EMBEDDING, "q4"):
                            data, block_scales = _for_embedding_kernel(data, block_scales)
                        scales.append(block_scales)
                    yield data

        data, bias = self._container.write(chunks()), self._checkpoint.tensors.get(f"{module}.bias")
        self._advance(math.prod(tensor.shape))
        return Matrix(
            kind,
            tensor.shape,
            data,
            self._container.write(scales) if scales else None,
            self._write(read_all(bias) * conditioning.rows) if bias else None,
        )

    def _write_constants(self, start: int) -> None:
        weights, model, context = self._weights, self._checkpoint.model, self._recipe.context

        def register(span: Span, shape: Iterable[int], dtype: str = "FLOAT") -> Constant:
            weights.constant_offsets.append(span.offset - start)
            return Constant(len(weights.constant_offsets) - 1, tuple(shape), dtype)

        kind, (rows, columns), data, scales, _ = weights.matrices[EMBEDDING]
        if scales is None:
            weights.embedding = [register(data, (rows, columns))]
        elif kind == "q8":
            weights.embedding = [register(data, (rows, columns), "CHAR"), register(scales, (rows,))]
        else:
            table = register(data, (rows, columns // 2), "BYTE")
            weights.embedding = [table, register(scales, (rows, columns // GROUP), "HALF")]

        def add(array: np.ndarray) -> Constant:
            return register(self._write(array), array.shape)

        for rope in dict.fromkeys(layer.rope for layer in model.layers if layer.rope):
            weights.ropes[rope] = RopeConstants(add(rope.rates(model.head_dim)), add(rope.amplitudes(model.head_dim)))
        weights.balances = {index: Balance(*map(add, arrays)) for index, arrays in self._balances.items()}
        arrays = self._vectors | {"positions": np.arange(context)}
        if any(layer.window and layer.window < context for layer in model.layers):
            arrays |= {"visible": np.zeros(1), "hidden": np.full(1, -math.inf)}
        weights.constants = {name: add(array) for name, array in arrays.items()}
        weights.constant_segment = Span(start, self._container.tell() - start)

    def _write(self, array: np.ndarray) -> Span:
        return self._container.write([array.astype(np.float32, copy=False)])

    def _advance(self, parameters: int) -> None:
        self._done += parameters
        if self._progress:
            self._progress(self._done, self._total)


def _for_embedding_kernel(data: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """It wants the even column in the high nibble, and before ExecuTorch 1.4 it takes no bf16 scales.

    fp16 holds a bf16 scale exactly from 2^-17 to 65,280. Below that it is off by less than 2^-25.
    """
    return data << 4 | data >> 4, np.minimum(from_bf16(scales), np.finfo(np.float16).max).astype(np.float16)


def _convert(
    tensor: Tensor, kind: str, conditioning: Conditioning, block: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray | None]:
    """The data and the scales of a block of rows."""
    weight = tensor.read(*block)
    if kind == "fp32":
        return weight, None
    weight *= conditioning.columns
    weight *= np.broadcast_to(conditioning.rows, tensor.shape[0])[slice(*block), None]
    if kind == "q8":
        return quantize_q8(weight)
    importance = np.broadcast_to(conditioning.importance, tensor.shape[1])
    if conditioning.feedback:
        return quantize_q4_with_feedback(weight, importance, conditioning.feedback)
    return quantize_q4(weight, importance)
