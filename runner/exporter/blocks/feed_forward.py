"""The gated feed-forward block that every family has."""

from dataclasses import dataclass

from runner.exporter.blocks.block import Residual
from runner.exporter.ops import Ops, V
from runner.exporter.parameters import Linear, Smoothing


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
        return [Smoothing((self.gate, self.up), self.norm.weight), Smoothing((self.down,), self.up)]
