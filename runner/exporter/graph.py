"""The methods that run the model. Each is an embedding, then delegates with an attention call between each two."""

from abc import ABC, abstractmethod

from runner.exporter.architectures import Architecture
from runner.exporter.checkpoint import EMBEDDING, HEAD
from runner.exporter.container import Container
from runner.exporter.flatbuffer import Table, program_schema
from runner.exporter.plan import Plan
from runner.exporter.rope import Rope
from runner.exporter.stock_cache import StockCache
from runner.exporter.weights import Weights
from runner.exporter.xnnpack import Delegate, serialize_graph
from runner.program.format import BATCH_METHOD

CHUNK = 256  # the most tokens in one call


def build_methods(model: Architecture, weights: Weights, container: Container, context: int) -> list[Table]:
    blobs: dict[str, int] = {}
    return [
        _StockMethod("forward", model, weights, container, blobs, context, last_only=True).build(),
        _StockMethod("forward_all", model, weights, container, blobs, context, last_only=False).build(),
        _BatchMethod(model, weights, container, blobs).build(),
    ]


class _Method(ABC):
    """What the methods share. They differ in where positions come from, and in who keeps the keys and values."""

    inputs: list[int]
    positions: int  # fp32 [1, tokens, 1, 1]

    def __init__(
        self, name: str, model: Architecture, weights: Weights, container: Container, blobs: dict[str, int], chunk: int
    ) -> None:
        self.plan, self.model, self.weights, self.container = Plan(name), model, weights, container
        self.chunk = chunk
        self.blobs = blobs  # the segment of each graph written so far, so that the methods share equal ones
        self.tokens = self.plan.tensor([1, chunk], "LONG")

    @abstractmethod
    def _attend(self, q: int, k: int, v: int, index: int, out: int) -> None: ...

    @abstractmethod
    def _wanted_rows(self, tensor: int) -> int:
        """The tokens that get logits."""

    def build(self) -> Table:
        plan, model = self.plan, self.model
        # Every layer reuses these. A delegate reads the residual from one tensor and writes it to the other.
        residual, spare = (plan.tensor([1, self.chunk, model.width]) for _ in range(2))
        q, k, v, attended = (
            plan.tensor([1, self.chunk, heads, model.head_dim])
            for heads in (model.heads, model.kv_heads, model.kv_heads, model.heads)
        )
        tables: dict[Rope | None, list[int]] = {None: []}
        tables |= {rope: self._rotations(rope) for rope in self.weights.ropes}

        delegate = self._delegate()
        x = delegate.scale_embedding(delegate.input(self._embed(residual)))
        for index, layer in enumerate(model.layers):
            residual, spare = spare, residual
            delegate.output(x, residual)
            results = delegate.before_attention(x, index, [delegate.input(table) for table in tables[layer.rope]])
            for value, tensor in zip(results, (q, k, v), strict=True):
                delegate.output(value, tensor)
            self._call(delegate)
            self._attend(q, k, v, index, attended)
            if index == len(model.layers) - 1:
                residual, attended = self._wanted_rows(residual), self._wanted_rows(attended)
            delegate = self._delegate()
            x = delegate.after_attention(delegate.input(residual), delegate.input(attended), index)

        logits = plan.tensor([*x.shape[:-1], self.weights.matrices[HEAD].shape[0]], dynamic=len(x.shape) == 3)
        delegate.output(delegate.logits(x), logits)
        self._call(delegate)
        return plan.finish(self.inputs, [logits])

    def _rotations(self, rope: Rope) -> list[int]:
        """cos and sin for this call's tokens. Tables of every position would take memory, and save no time."""
        plan, constants = self.plan, self.weights.ropes[rope]

        def call(operator: str, *args: int) -> int:
            return plan.call(f"aten::{operator}.out", *args, plan.tensor([1, self.chunk, 1, self.model.head_dim]))

        angles = call("mul", self.positions, plan.constant(constants.rates))
        tables = [call("cos", angles), call("sin", angles)]
        if rope.amplitude == 1:
            return tables
        return [call("mul", table, plan.constant(constants.amplitudes)) for table in tables]

    def _delegate(self) -> Delegate:
        return Delegate(self.model, self.weights, self.plan, self.container)

    def _call(self, delegate: Delegate) -> None:
        graph = delegate.graph()
        key = repr(graph)
        if key not in self.blobs:
            self.blobs[key] = self.container.segment(self.container.write([serialize_graph(graph)]))
        self.plan.delegate(self.blobs[key], delegate.args)

    def _embed(self, out: int) -> int:
        plan, kind = self.plan, self.weights.matrices[EMBEDDING].kind
        table = [plan.constant(constant) for constant in self.weights.embedding]
        if kind == "fp32":
            return plan.call("aten::embedding.out", *table, self.tokens, *map(plan.scalar, (-1, False, False)), out)
        name, limit = ("embedding_byte", 128) if kind == "q8" else ("embedding_4bit", 8)
        zero_points_and_range = map(plan.scalar, (None, -limit, limit - 1))
        dtype = plan.scalar(program_schema().enum("ScalarType", "FLOAT"))
        operator = f"quantized_decomposed::{name}.dtype_out"
        return plan.call(operator, *table, *zero_points_and_range, self.tokens, dtype, out)


class _StockMethod(_Method):
    """For ExecuTorch's own runner: one sequence, of up to `context` positions, whose cache is in planned memory."""

    def __init__(
        self,
        name: str,
        model: Architecture,
        weights: Weights,
        container: Container,
        blobs: dict[str, int],
        context: int,
        last_only: bool,
    ) -> None:
        super().__init__(name, model, weights, container, blobs, min(CHUNK, context))
        self.last_only = last_only
        plan = self.plan
        position = plan.tensor([1], "LONG", dynamic=False)
        self.inputs = [self.tokens, position]
        start = plan.call("aten::_local_scalar_dense", position, plan.scalar(0))
        count = plan.call("aten::sym_size.int", self.tokens, plan.scalar(1), plan.scalar(0))
        self.cache = StockCache(plan, weights.constants, context, self.chunk, start, count)
        self.positions = self.cache.positions(1, -1, 1, 1)

    def _attend(self, q: int, k: int, v: int, index: int, out: int) -> None:
        window, balance = self.model.layers[index].window, self.weights.balances.get(index)
        self.cache.attend(q, k, v, window, self.model.attention_scale, balance, out)

    def _wanted_rows(self, tensor: int) -> int:
        if not self.last_only:
            return tensor
        plan = self.plan
        out = plan.tensor([1, *plan.shape(tensor)[2:]], dynamic=False)
        return plan.call("aten::select_copy.int_out", tensor, plan.scalar(1), plan.scalar(-1), out)


class _BatchMethod(_Method):
    """For our host: rows of several sequences, each with its own position, and logits for the rows that are named.

    Nothing in it depends on a context. The host keeps every sequence's keys and values, so the caches that the
    attention operator asks for are placeholders. The operators are stock all the same, so any runtime can load it.
    """

    def __init__(self, model: Architecture, weights: Weights, container: Container, blobs: dict[str, int]) -> None:
        super().__init__(BATCH_METHOD, model, weights, container, blobs, CHUNK)
        self.positions = self.plan.tensor([1, CHUNK, 1, 1])
        self.rows = self.plan.tensor([CHUNK], "LONG")
        self.inputs = [self.tokens, self.positions, self.rows]
        self.placeholder = self.plan.tensor([1, 0, model.kv_heads, model.head_dim], dynamic=False)

    def _attend(self, q: int, k: int, v: int, index: int, out: int) -> None:
        start_length_mask_dropout_causal = map(self.plan.scalar, (0, 0, None, 0.0, True))
        args = q, k, v, self.placeholder, self.placeholder, *start_length_mask_dropout_causal
        self.plan.call("llama::sdpa_with_kv_cache.out", *args, self.plan.scalar(self.model.attention_scale), out)

    def _wanted_rows(self, tensor: int) -> int:
        plan = self.plan
        return plan.call("aten::index_select.out", tensor, plan.scalar(1), self.rows, plan.tensor(plan.shape(tensor)))
