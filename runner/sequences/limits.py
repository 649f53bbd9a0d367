"""What a method remembers between calls, and so how far it can go and when it can go back."""

import math
from typing import NamedTuple

from runner.program import Method, TensorSpec
from runner.program.caches import cache_operands

_SLOT_WRITERS = ("aten::index_put", "aten::index_copy", "aten::slice_scatter")


class StateLimits(NamedTuple):
    """Limits in tokens. The defaults describe a linear KV cache of unknown length."""

    length: float = math.inf  # positions that can be written
    chunk: float = math.inf  # tokens in one call
    # It can go back to any earlier position until more than this many have been written: then a ring buffer wraps.
    rewind_within: float = math.inf


def state_limits(method: Method, declared: int | None, window: int | None) -> StateLimits:
    """Read the limits from the state's shapes: no metadata marks a ring buffer or a recurrent state.

    `declared` is the context and `window` the sliding window, where the metadata gives them.
    """
    state, operands = method.state(), {spec.shape for spec in cache_operands(method)}
    # A ring keeps the position that each of its slots holds.
    rings = [spec for spec in state if spec.dtype in ("int64", "int32") and len(spec.shape) == 1 and spec.shape[0] > 1]
    slots = {ring.shape[0] for ring in rings}
    others = [spec for spec in state if spec not in rings]
    lengths = {shape[1] for shape in operands if len(shape) == 4}
    if operands:
        only_caches = all(spec.shape in operands for spec in others)
    else:
        plain = _plain_cache_lengths(method, others, declared)
        only_caches = bool(plain) and (len(plain) == 1 or plain <= slots | {declared, window})
        lengths = plain if only_caches else set()
    recurrent = not only_caches or any("gated_delta_rule" in operator for operator in method.operators)
    return StateLimits(
        length=min(lengths - slots, default=math.inf),
        chunk=min(map(_ring_chunk, rings), default=math.inf),
        rewind_within=0 if recurrent else min(slots, default=math.inf),
    )


def _plain_cache_lengths(method: Method, state: list[TensorSpec], declared: int | None) -> set[int]:
    """The lengths of caches that ATen operators write to; none if any of the state is something else."""
    writes_slots = any(operator.startswith(_SLOT_WRITERS) for operator in method.operators)
    if not writes_slots or any(len(spec.shape) != 4 for spec in state):
        return set()
    # Heads come before positions, except in a few files that keep the layout of the custom operators.
    return {declared if declared and declared in spec.shape[1:3] else max(spec.shape[1:3]) for spec in state}


def _ring_chunk(ring: TensorSpec) -> int:
    """A call longer than the window overwrites keys that its first tokens need, and the input's bound allows it.

    A ring has twice the window. One with sink slots (its positions are stored) hides how many, so allow for half.
    """
    return max(1, ring.shape[0] // (4 if ring.initialised else 2))
