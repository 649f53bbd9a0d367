"""The two methods that run the model: an embedding, then delegates with an attention call between each two."""

from runner.exporter.architectures import Architecture
from runner.exporter.checkpoint import EMBEDDING, HEAD
from runner.exporter.container import Container
from runner.exporter.flatbuffer import Table, program_schema
from runner.exporter.plan import CACHES, Constant, Plan
from runner.exporter.rope import Rope
from runner.exporter.weights import Weights
from runner.exporter.xnnpack import Delegate, serialize_graph

CHUNK = 256  # the most tokens in one call


def build_methods(model: Architecture, weights: Weights, container: Container, context: int) -> list[Table]:
    blobs: dict[str, int] = {}
    return [
        _Method(Plan(name), model, weights, container, context, blobs).build(last_only)
        for name, last_only in (("forward", True), ("forward_all", False))
    ]


class _Method:
    def __init__(
        self,
        plan: Plan,
        model: Architecture,
        weights: Weights,
        container: Container,
        context: int,
        blobs: dict[str, int],
    ) -> None:
        self.plan, self.model, self.weights, self.container = plan, model, weights, container
        self.context, self.chunk = context, min(CHUNK, context)
        self.blobs = blobs  # the segment of each graph written so far, so that the methods share equal ones
        self.tokens = plan.tensor([1, self.chunk], "LONG")
        self.position = plan.tensor([1], "LONG", dynamic=False)
        self.start = plan.call("aten::_local_scalar_dense", self.position, plan.scalar(0))
        self.count = plan.call("aten::sym_size.int", self.tokens, plan.scalar(1), plan.scalar(0))

    def build(self, last_only: bool) -> Table:
        plan, model = self.plan, self.model
        # Every layer reuses these. A delegate reads the residual from one tensor and writes it to the other.
        residual, spare = (plan.tensor([1, self.chunk, model.width]) for _ in range(2))
        q, k, v, attended = (
            plan.tensor([1, self.chunk, heads, model.head_dim])
            for heads in (model.heads, model.kv_heads, model.kv_heads, model.heads)
        )
        tables: dict[Rope | None, list[int]] = {None: []}
        tables |= {rope: [self._rows(table, axis=1) for table in pair] for rope, pair in self.weights.ropes.items()}
        windows = {layer.window for layer in model.layers if layer.window and layer.window < self.context}
        masks: dict[int | None, int] = {window: self._window_mask(window) for window in sorted(windows)}

        delegate = self._delegate()
        x = delegate.scale_embedding(delegate.input(self._embed(residual)))
        for index, layer in enumerate(model.layers):
            residual, spare = spare, residual
            delegate.output(x, residual)
            results = delegate.before_attention(x, index, [delegate.input(table) for table in tables[layer.rope]])
            for value, tensor in zip(results, (q, k, v), strict=True):
                delegate.output(value, tensor)
            self._call(delegate)
            self._attend(q, k, v, masks.get(layer.window), attended)
            if last_only and index == len(model.layers) - 1:
                residual, attended = self._last_position(residual), self._last_position(attended)
            delegate = self._delegate()
            x = delegate.after_attention(delegate.input(residual), delegate.input(attended), index)

        logits = plan.tensor([*x.shape[:-1], self.weights.matrices[HEAD].shape[0]], dynamic=not last_only)
        delegate.output(delegate.logits(x), logits)
        self._call(delegate)
        return plan.finish([self.tokens, self.position], [logits])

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

    def _rows(self, table: Constant, axis: int) -> int:
        """The part of a table that belongs to this call's positions."""
        plan, shape = self.plan, list(table.shape)
        shape[axis] = self.chunk
        args = plan.constant(table), plan.scalar(axis), self.start, self.count
        return plan.call("aten::narrow_copy.out", *args, plan.tensor(shape))

    def _window_mask(self, window: int) -> int:
        """[tokens, context]: 0 where the key lies 0 to window - 1 positions before the query, else -inf."""
        plan, constants, shape = self.plan, self.weights.constants, [self.chunk, self.context]
        keys = constants["positions"]
        queries = self._rows(keys._replace(shape=(self.context, 1)), axis=0)
        distance = plan.call("aten::sub.out", queries, plan.constant(keys), plan.scalar(1), plan.tensor(shape))
        clamped = plan.call("aten::clamp.out", distance, plan.scalar(0), plan.scalar(window - 1), plan.tensor(shape))
        visible = plan.call("aten::eq.Tensor_out", distance, clamped, plan.tensor(shape, "BOOL"))
        choices = plan.constant(constants["visible"]), plan.constant(constants["hidden"])
        return plan.call("aten::where.self_out", visible, *choices, distance)

    def _attend(self, q: int, k: int, v: int, mask: int | None, out: int) -> None:
        plan, model = self.plan, self.model
        shape = [1, self.context, model.kv_heads, model.head_dim]
        caches = [plan.tensor(shape, dynamic=False, buffer=CACHES) for _ in "kv"]
        unused = plan.tensor([1], dynamic=False)
        for new, cache in zip((k, v), caches, strict=True):
            plan.call("llama::update_cache.out", new, cache, self.start, unused)
        dropout, causal, scale = map(plan.scalar, (0.0, mask is None, model.attention_scale))
        mask = plan.scalar(None) if mask is None else mask
        plan.call("llama::custom_sdpa.out", q, *caches, self.start, mask, dropout, causal, scale, out)

    def _last_position(self, tensor: int) -> int:
        plan = self.plan
        out = plan.tensor([1, *plan.shape(tensor)[2:]], dynamic=False)
        return plan.call("aten::select_copy.int_out", tensor, plan.scalar(1), plan.scalar(-1), out)
