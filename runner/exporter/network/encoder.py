"""Models in which every token sees every other and nothing is remembered: one for texts, and one for pictures."""

from dataclasses import dataclass

from runner.exporter.network.network import Network
from runner.exporter.network.ops import Ops, V
from runner.exporter.network.parameters import Embedding, Linear, Norm, Vector

COLOURS = 3


@dataclass(frozen=True, kw_only=True)
class TextEncoder(Network):
    words: Embedding
    positions: Vector  # [longest, width]
    segment: Vector  # added to every token: the whole text is BERT's first segment
    norm: Norm
    longest: int  # text, in tokens

    @property
    def vocab_size(self) -> int:
        return self.words.rows

    def embed(self, ops: Ops[V]) -> V:
        tokens = ops.add(ops.look_up(self.words), ops.vector(self.segment))
        return ops.norm(ops.add(tokens, ops.by_position(self.positions)), self.norm)

    def result(self, ops: Ops[V], x: V) -> V:
        return x


@dataclass(frozen=True, kw_only=True)
class VisionEncoder(Network):
    """A square picture becomes a token for each patch. Each square of `merge` by `merge` then becomes one result."""

    image_size: int
    patch_size: int
    merge: int
    patches: Linear  # the convolution, whose steps do not overlap
    positions: Vector  # [patches, width]
    final_norm: Norm
    connector: Linear
    connector_scales: Vector  # for smoothing

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size

    @property
    def tokens(self) -> int:
        """In the result."""
        return (self.side // self.merge) ** 2

    def embed(self, ops: Ops[V]) -> V:
        side, size, values = self.side, self.patch_size, COLOURS * self.patch_size**2
        rows = ops.regroup(ops.pixels, [COLOURS, side, size, side, size], [1, 3, 0, 2, 4], values)
        if padding := self.patches.columns - values:  # any values will do, since their weights are zeros
            rows = ops.rearrange(rows, [(0, values), (0, padding)])
        return ops.add(ops.project(rows, self.patches)[0], ops.vector(self.positions))

    def result(self, ops: Ops[V], x: V) -> V:
        side, merge = self.side // self.merge, self.merge
        axes = [side, merge, side, merge * self.width]
        merged = ops.regroup(ops.norm(x, self.final_norm), axes, [0, 2, 1, 3], self.connector.columns)
        return ops.project(ops.multiply(merged, ops.vector(self.connector_scales)), self.connector)[0]
