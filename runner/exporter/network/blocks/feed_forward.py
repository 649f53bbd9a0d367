"""The feed-forward blocks: the gated one that every decoder has, and an encoder's plain one."""

from dataclasses import dataclass

from runner.exporter.network.blocks.block import Residual
from runner.exporter.network.ops import Ops, V
from runner.exporter.network.parameters import Linear, Smoothing, Vector


@dataclass(frozen=True, kw_only=True)
class FeedForward(Residual):
    gate: Linear
    up: Linear
    down: Linear
    activation: str

    def update(self, ops: Ops[V], x: V) -> V:
        gate, up = ops.project(x, self.gate, self.up)
        return ops.project(ops.multiply(ops.activate(gate, self.activation), up), self.down)[0]

    def smoothing(self) -> list[Smoothing]:
        return [Smoothing((self.gate, self.up), self.smoothing_source), Smoothing((self.down,), self.up)]


@dataclass(frozen=True, kw_only=True)
class PlainFeedForward(Residual):
    up: Linear
    activation: str
    down_scales: Vector  # for smoothing, which cannot pass through the activation
    down: Linear

    def update(self, ops: Ops[V], x: V) -> V:
        inner = ops.activate(ops.project(x, self.up)[0], self.activation)
        return ops.project(ops.multiply(inner, ops.vector(self.down_scales)), self.down)[0]

    def smoothing(self) -> list[Smoothing]:
        return [Smoothing((self.up,), self.smoothing_source), Smoothing((self.down,), self.down_scales)]
