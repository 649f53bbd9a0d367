"""What every block has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from runner.exporter.ops import Ops, V
from runner.exporter.parameters import Norm, Smoothing
from runner.program.format import DeclaredState


class Block(ABC):
    """A frozen dataclass. Its tensors are the parameters among its fields."""

    @abstractmethod
    def forward(self, ops: Ops[V], x: V) -> V:
        """The residual stream after this block."""

    @abstractmethod
    def smoothing(self) -> list[Smoothing]:
        """Each of its matrices is a reader in one of these."""

    def state(self) -> list[DeclaredState]:
        """What it remembers of a sequence: an entry for each call of `attend`, `convolve` or `delta_rule`, in order."""
        return []


@dataclass(frozen=True, kw_only=True)
class Residual(Block):
    """Adds something to the stream, which it reads through a norm."""

    norm: Norm
    output_norm: Norm | None = None

    @abstractmethod
    def update(self, ops: Ops[V], x: V) -> V: ...

    def forward(self, ops: Ops[V], x: V) -> V:
        return ops.add(x, ops.norm(self.update(ops, ops.norm(x, self.norm)), self.output_norm))
