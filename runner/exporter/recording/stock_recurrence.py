"""The recurrent state of the stock methods: a convolution's last rows, and the delta rule's matrices."""

from runner.exporter.recording.plan import CACHES, Plan


class StockRecurrence:
    """Adds each layer's state to a method. `start` and `count` are the call's position and length."""

    def __init__(self, plan: Plan, start: int, count: int) -> None:
        self._plan, self._start, self._count = plan, start, count
        self._is_first: int | None = None

    def earlier(self, x: int, rows: int) -> list[int]:
        """x [1, tokens, channels] as it was `rows` tokens earlier, and so on down to one token earlier."""
        plan, (_, chunk, channels) = self._plan, self._plan.shape(x)
        state, axis = self._new_state([1, rows, channels]), plan.scalar(1)
        joined = plan.call("aten::cat.out", plan.tensors(state, x), axis, plan.temporary([1, rows + chunk, channels]))
        plan.call("aten::narrow_copy.out", joined, axis, self._count, plan.scalar(rows), state)
        return [
            plan.call(
                "aten::narrow_copy.out", joined, axis, plan.scalar(row), self._count, plan.temporary(plan.shape(x))
            )
            for row in range(rows)
        ]

    def delta_rule(self, q: int, k: int, v: int, decay: int, beta: int, out: int) -> None:
        """Heads come before tokens in all of them."""
        plan, (_, heads, _, key_dim) = self._plan, self._plan.shape(k)
        shape = [1, heads, key_dim, plan.shape(v)[-1]]
        state, after = self._new_state(shape), plan.temporary(shape)  # the operator cannot work in place
        plan.call("llama::gated_delta_rule.out", q, k, v, decay, beta, state, out, after, outs=2)
        plan.call("aten::narrow_copy.out", after, *map(plan.scalar, (0, 0, 1)), state)

    def _new_state(self, shape: list[int]) -> int:
        """The stock runner's reset() only sets the position to 0, so a call at that position clears the state."""
        plan = self._plan
        if self._is_first is None:
            self._is_first = plan.call("executorch_prim::eq.Scalar", self._start, plan.scalar(0), plan.scalar(False))
        state = plan.tensor(shape, dynamic=False, buffer=CACHES)
        with plan.only_if(self._is_first):
            plan.call("aten::fill.Scalar_out", state, plan.scalar(0.0), state)
        return state
