"""What a decoder and an encoder have in common: layers that are lists of blocks, between an input and a result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from runner.exporter.network.blocks.block import Block
from runner.exporter.network.ops import Ops, V
from runner.exporter.network.parameters import Embedding, Linear, Parameter, Shapes, Vector, parameters_of
from runner.program.format import DeclaredState

Layer = tuple[Block, ...]


@dataclass(frozen=True)
class Network(ABC):
    layers: tuple[Layer, ...]
    width: int

    @abstractmethod
    def embed(self, ops: Ops[V]) -> V:
        """The first layer's input."""

    @abstractmethod
    def result(self, ops: Ops[V], x: V) -> V:
        """What a method returns, given the last layer's output."""

    @cached_property
    def parameters(self) -> list[Parameter]:
        return list(dict.fromkeys(parameters_of(self)))

    @property
    def matrices(self) -> list[Linear | Embedding]:
        return [parameter for parameter in self.parameters if not isinstance(parameter, Vector)]

    def blocks(self) -> Iterator[Block]:
        return (block for layer in self.layers for block in layer)

    def state(self) -> list[DeclaredState]:
        return [entry for block in self.blocks() for entry in block.state()]

    def stored(self) -> Shapes:
        """The tensors that a checkpoint must have, a tied head included."""
        return {name: shape for parameter in self.parameters for name, shape in parameter.stored().items()}

    def count_parameters(self) -> int:
        return sum(map(math.prod, self.stored().values()))
