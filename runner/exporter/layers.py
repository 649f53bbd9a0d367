"""The model's arithmetic, written once. xnnpack.py records it as a graph; calibration.py runs it on arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from runner.exporter.architectures import ATTENTION, MLP, Architecture
from runner.exporter.checkpoint import EMBEDDING, FINAL_NORM, HEAD, Checkpoint, layer_prefix
from runner.exporter.tensors import read_all

V = TypeVar("V")


def read_vectors(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Everything that `Decoder.vector` can name: the norms' weights and a few constants."""
    model = checkpoint.model
    vectors = {
        name.removesuffix(".weight"): read_all(tensor) + model.norm_offset
        for name, tensor in checkpoint.tensors.items()
        if name.endswith("norm.weight")
    }
    scalars: dict[str, float] = {}
    if model.activation == "gelu_tanh":
        scalars |= {"gelu_linear": math.sqrt(8 / math.pi), "gelu_cubic": 0.044715 * math.sqrt(8 / math.pi)}
    if model.logit_cap:
        scalars["logit_cap"] = model.logit_cap
    vectors[EMBEDDING] = np.full(model.width, model.embedding_scale, np.float32)
    return vectors | {name: np.array([value], np.float32) for name, value in scalars.items()}


class Decoder(ABC, Generic[V]):
    """The steps between attention calls, over values of any type V."""

    def __init__(self, model: Architecture) -> None:
        self.model = model

    @abstractmethod
    def op(self, name: str, *inputs: V) -> V:
        """An elementwise operation, by XNNPACK's name for it."""

    @abstractmethod
    def vector(self, name: str) -> V: ...

    @abstractmethod
    def project(self, x: V, modules: Sequence[str]) -> list[V]:
        """Apply several linear layers to one input."""

    @abstractmethod
    def mean_square(self, x: V) -> V:
        """The mean of the squares along the last axis, plus the norms' epsilon."""

    @abstractmethod
    def reshape(self, x: V, axes: int, tail: list[int]) -> V:
        """Give the last `axes` axes the shape `tail`."""

    @abstractmethod
    def rearrange(self, x: V, ranges: list[tuple[int, int]]) -> V:
        """Join these ranges of the last axis."""

    def scale_embedding(self, x: V) -> V:
        return self.op("Multiply", x, self.vector(EMBEDDING))

    def before_attention(self, x: V, layer: int, tables: Sequence[V]) -> list[V]:
        """q, k and v as [batch, tokens, heads, head_dim]. `tables` is cos and sin, or empty without RoPE."""
        model, prefix = self.model, layer_prefix(layer)
        q, k, v = self.project(self._norm(x, prefix + "input_layernorm"), [prefix + name for name in ATTENTION[:3]])
        q = self.reshape(q, 1, [model.heads, model.head_dim])
        k, v = (self.reshape(part, 1, [model.kv_heads, model.head_dim]) for part in (k, v))
        if model.qk_norm:
            q, k = self._norm(q, prefix + "self_attn.q_norm"), self._norm(k, prefix + "self_attn.k_norm")
        if rope := model.layers[layer].rope:
            q, k = (self._rotate(part, len(rope.frequencies), *tables) for part in (q, k))
        return [q, k, v]

    def after_attention(self, x: V, attended: V, layer: int) -> V:
        model, prefix = self.model, layer_prefix(layer)
        (update,) = self.project(self.reshape(attended, 2, [model.heads * model.head_dim]), [prefix + ATTENTION[3]])
        x = self._join(x, update, prefix + "post_attention_layernorm")
        gate, up = self.project(self._norm(x, prefix + model.mlp_norm), [prefix + name for name in MLP[:2]])
        (update,) = self.project(self.op("Multiply", self._activate(gate), up), [prefix + MLP[2]])
        return self._join(x, update, prefix + "post_feedforward_layernorm")

    def final_norm(self, x: V) -> V:
        return self._norm(x, FINAL_NORM)

    def logits(self, x: V) -> V:
        (logits,) = self.project(self.final_norm(x), [HEAD])
        if not self.model.logit_cap:
            return logits
        cap = self.vector("logit_cap")
        return self.op("Multiply", self.op("Tanh", self.op("Div", logits, cap)), cap)

    def _norm(self, x: V, name: str) -> V:
        unit = self.op("Multiply", x, self.op("ReciprocalSquareRoot", self.mean_square(x)))
        return self.op("Multiply", unit, self.vector(name))

    def _join(self, x: V, update: V, norm: str) -> V:
        return self.op("Add", x, self._norm(update, norm) if self.model.output_norms else update)

    def _rotate(self, x: V, pairs: int, cos: V, sin: V) -> V:
        ranges = [(pairs, 2 * pairs), (0, pairs), (2 * pairs, self.model.head_dim)]
        swapped = self.rearrange(x, [(start, stop) for start, stop in ranges if start < stop])
        return self.op("Add", self.op("Multiply", x, cos), self.op("Multiply", swapped, sin))

    def _activate(self, x: V) -> V:
        gate = x
        if self.model.activation == "gelu_tanh":  # XNNPACK's Gelu is the exact one; (1 + tanh(u)) / 2 = sigmoid(2u)
            cubic = self.op("Multiply", self.op("Square", x), self.vector("gelu_cubic"))
            gate = self.op("Multiply", x, self.op("Add", cubic, self.vector("gelu_linear")))
        return self.op("Multiply", x, self.op("Sigmoid", gate))
