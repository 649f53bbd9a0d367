"""A whole model: an embedding, layers that are lists of blocks, and a head."""

from dataclasses import dataclass
from functools import cached_property

from runner.exporter.network.encoder import VisionEncoder
from runner.exporter.network.network import Network
from runner.exporter.network.ops import Ops, V
from runner.exporter.network.parameters import Embedding, Linear, Norm, Parameter, Smoothing, Vector, parameters_of
from runner.exporter.network.rope import Rope

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class Architecture(Network):
    final_norm: Norm
    tied: bool
    rope: Rope  # of the layers that see the whole context, which it limits
    vocab_size: int = 1  # set later, from the embedding's rows or, before any download, from the config
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    has_head: bool = True  # an embedding model has none, and its result is the last layer's states
    unused: frozenset[str] = frozenset()  # tensors that a checkpoint may hold, and that transformers ignores too
    tower: VisionEncoder | None = None  # gives the embeddings of pictures. Its parameters are not among the decoder's

    @property
    def takes_embeddings(self) -> bool:
        """If so, the first layer's input must stay in the checkpoint's own basis and units."""
        return self.tower is not None

    @property
    def embedding(self) -> Embedding:
        return Embedding(EMBEDDING, self.vocab_size, self.width)

    @property
    def embedding_scales(self) -> Vector:
        """One for each channel, since they also undo the smoothing of a tied head."""
        return Vector(f"{EMBEDDING}.scales", (self.width,), scale=self.embedding_scale, learned=False)

    @property
    def head(self) -> Linear:
        return Linear(HEAD, self.vocab_size, self.width)

    @property
    def head_smoothing(self) -> Smoothing:
        return Smoothing((self.head,), self.final_norm.weight)

    @cached_property
    def parameters(self) -> list[Parameter]:
        everything = self.embedding, self.embedding_scales, self.layers, self.final_norm, self.has_head and self.head
        return list(dict.fromkeys(parameters_of(everything)))

    def count_parameters(self) -> int:
        return super().count_parameters() - self.tied * self.vocab_size * self.width

    def embed(self, ops: Ops[V]) -> V:
        ops.embeddings = ops.multiply(ops.look_up(self.embedding), ops.vector(self.embedding_scales))
        return ops.embeddings

    def result(self, ops: Ops[V], x: V) -> V:
        """The logits, if there is a head."""
        states = ops.norm(x, self.final_norm)
        if not self.has_head:
            return states
        (logits,) = ops.project(states, self.head)
        if not self.logit_cap:
            return logits
        cap = ops.number(self.logit_cap)
        return ops.multiply(ops.op("Tanh", ops.op("Div", logits, cap)), cap)
