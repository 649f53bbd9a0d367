"""The methods that run an encoder. They have stock operators, but only our host can keep a batch's texts apart."""

from collections.abc import Sequence

from runner.exporter.network.encoder import COLOURS, TextEncoder, VisionEncoder
from runner.exporter.network.ops import AttentionSpec
from runner.exporter.network.parameters import Vector
from runner.exporter.recording.graph import Recorder, Traced
from runner.exporter.writing.container import PteWriter
from runner.exporter.writing.weights import Weights
from runner.program.format import BATCH_METHOD, VISION_METHOD

BATCH_TOKENS = 512  # in one call, unless a single text may be longer


def record_encoder(model: TextEncoder | VisionEncoder, weights: Weights, container: PteWriter) -> list[Recorder]:
    methods: list[Recorder]
    if isinstance(model, VisionEncoder):
        methods = [_OneTile(model, weights, container)]
    else:
        methods = [_OneText(model, weights, container), _ManyTexts(model, weights, container)]
    for method in methods:
        method.record()
    return methods


class _EncoderMethod(Recorder):
    def _attend(self, q: int, new: Sequence[int], spec: AttentionSpec, out: int) -> None:
        start_mask_dropout_causal_scale = map(self.plan.scalar, (0, None, 0.0, False, spec.scale))
        self.plan.call("llama::custom_sdpa.out", q, *new, *start_mask_dropout_causal_scale, out)


class _OneText(_EncoderMethod):
    def __init__(self, model: TextEncoder, weights: Weights, container: PteWriter) -> None:
        super().__init__("forward", model, weights, container, model.longest)
        self.inputs = [self.tokens]

    def by_position(self, table: Vector) -> Traced:
        plan, rows = self.plan, self._tensor(self.vector(table))
        count = plan.call("aten::sym_size.int", self.tokens, plan.scalar(1), plan.scalar(0))
        args = rows, plan.scalar(0), plan.scalar(0), count, plan.temporary(plan.shape(rows))
        return Traced(plan.call("aten::narrow_copy.out", *args))


class _ManyTexts(_EncoderMethod):
    """The texts lie end to end. The host is told their lengths, and gives each an attention of its own."""

    def __init__(self, model: TextEncoder, weights: Weights, container: PteWriter) -> None:
        super().__init__(BATCH_METHOD, model, weights, container, max(model.longest, BATCH_TOKENS))
        self._positions = self.plan.tensor([1, self.chunk], "LONG")
        self.inputs = [self.tokens, self._positions]

    def by_position(self, table: Vector) -> Traced:
        return Traced(self._call_float_embedding(self._tensor(self.vector(table)), self._positions))


class _OneTile(_EncoderMethod):
    def __init__(self, model: VisionEncoder, weights: Weights, container: PteWriter) -> None:
        super().__init__(VISION_METHOD, model, weights, container, model.side**2)
        self.inputs = [self.plan.tensor([1, COLOURS, model.image_size, model.image_size], dynamic=False)]
        self.pixels = Traced(self.inputs[0])
