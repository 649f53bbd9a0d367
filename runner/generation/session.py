"""A loaded model and the tokens that its cache holds."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from os import PathLike

import numpy as np

from runner.errors import ModelError
from runner.program import Program
from runner.runtime import Runtime, open_runtime, refuse_other_backends, widen
from runner.runtime.native import NativeRuntime
from runner.sequences.convention import Call, recognise

# A prompt goes in calls no longer than this, so that Ctrl-C and a client's hanging up are noticed between them.
_PREFILL_CHUNK = 512
# Where a call returns logits for every token, a longer one only adds to the memory in use.
_EVERY_ROW_CHUNK = 128
# Our kernels have one order of sums for calls of up to this many tokens, and another for all longer calls.
SHORT_CALL = 8


def _on_own_kernels(runtime: Runtime) -> bool:
    """Only then is it known which calls give the same sums. XNNPACK makes no promise."""
    own, forwarded = runtime.delegate_counts() if isinstance(runtime, NativeRuntime) else (0, 0)
    return own > 0 and forwarded == 0


class Session:
    """Maps every calling convention onto the runtime. Hold `lock` for as long as you use a call's logits."""

    def __init__(
        self,
        program: Program,
        *,
        method: str | None = None,
        data_paths: Sequence[str | PathLike[str]] = (),
        runtime: str = "auto",
        threads: int | None = None,
    ) -> None:
        refuse_other_backends(program)
        self.program = program
        self.convention = recognise(program, method)
        self.context = self.convention.context
        self.context_advice = self.convention.context_reason or "For more, export it with a longer --context."
        self.parallel = 1
        self.vocab_size = self.convention.step.vocab_size
        self.runtime: Runtime = open_runtime(
            program,
            self.convention.methods,
            data_paths=data_paths,
            choice=runtime,
            threads=threads,
            share_memory=self.convention.shares_memory,
        )
        exact = _on_own_kernels(self.runtime) and self.convention.rewind_within == math.inf
        # Only where a wrong guess can be taken back, and checking one changes no logit.
        self.can_speculate = exact and self.convention.ours and self.convention.score is not None
        # int8 rounding magnifies the last bit of a sum, so a prompt goes in long calls alone wherever it can:
        # its logits then do not depend on how it was cut, or on how much of it was in the cache.
        self._prefers_long = exact and self.convention.chunk > 2 * SHORT_CALL + 1
        self.lock = threading.RLock()
        self.user: object = None  # whoever fed the cache last
        self.tokens: list[int] = []
        self._written = 0  # the furthest position reached since the state was fresh, a call cut short included
        self._from_long = 0  # how many of the first tokens came in long calls
        self._settled = True  # the state is that of `tokens`, with nothing half written
        self._spoilt = False  # it may hold NaN, which no mask hides
        self._closed = False
        step = self.convention.step
        inputs = [np.zeros((1, 1), step.token_type), np.zeros(1, step.position_type or step.token_type)]
        self._step_inputs = (
            inputs if step.position_type and not step.embedder and step.logits_type == "float32" else None
        )
        self._step_token, self._step_position = (array.data for array in inputs)

    @property
    def capacity(self) -> int:
        """The most tokens that can be fed."""
        return self.context if self.convention.step.position_type else min(self.context, self.convention.chunk)

    def close(self) -> None:
        with self.lock:
            if not self._closed:
                self._closed = True
                self.runtime.close()

    def require_open(self) -> None:
        if self._closed:
            raise ModelError(f"{self.program.path} has been closed. Load it again.")

    def logits(self, ids: Sequence[int], *, reuse: bool = True) -> np.ndarray:
        """float32 [vocabulary], for the token after the ids."""
        with self.lock:
            self.user = None
            logits = self.feed(ids[self.keep_prefix(ids) if reuse else self.rewind(0) :])
            assert logits is not None
            self.best(logits)  # refuses NaN
            return logits.copy()

    def all_logits(self, ids: Sequence[int], first: int = 0) -> Iterator[np.ndarray]:
        """The logits after each of `ids[first:]`, in float32 blocks [tokens, vocabulary]."""
        with self.lock:
            self.user = None
            self.rewind(0)
            self.feed(ids[:first])
            for block in self.feed_all(ids[first:]):
                for row in block:
                    self.best(row)
                yield block.copy()

    def rewind(self, length: int) -> int:
        """Keep the first `length` tokens if this state can go back there, or else none. Returns how many are kept."""
        self.require_open()
        going_back = length < len(self.tokens) or not self._settled
        if self._spoilt or (going_back and self._written > self.convention.rewind_within):
            self.runtime.reset()
            length, self._written, self._spoilt = 0, 0, False
        del self.tokens[length:]
        self._from_long = min(self._from_long, length)
        self._settled = True
        return length

    def keep_prefix(self, ids: Sequence[int]) -> int:
        """Keep what the cache has of `ids`, short of the last one, whose logits are needed. Returns how many."""
        if self.convention.step.position_type is None:
            return self.rewind(0)
        limit = min(len(self.tokens), len(ids) - 1)
        kept = next((at for at in range(limit) if self.tokens[at] != ids[at]), limit)
        if self._prefers_long:
            kept = max(0, min(kept, len(ids) - SHORT_CALL - 1))
            if kept - self._from_long <= SHORT_CALL:  # a whole earlier reply would cost too much to compute again
                kept = min(kept, self._from_long)
        return self.rewind(kept)

    def feed(self, ids: Sequence[int], cancelled: Callable[[], bool] | None = None) -> np.ndarray | None:
        """Add tokens; return float32 logits for the next, valid until another call. None if cancelled on the way."""
        logits = None
        for call, chunk in self._chunks(ids, self.convention.prefill):
            if cancelled and cancelled():
                return None
            logits = self._run(call, chunk)[-1]
        return None if logits is None else widen(logits)

    def step(self, token: int) -> np.ndarray:
        """`feed` for one token.

        A step leaves the CPU's caches cold, so each numpy call around it costs ten times its usual. Hence a path
        that makes no arrays for the common kind of file.
        """
        call, position = self.convention.step, len(self.tokens)
        if self._step_inputs is None:
            return widen(self._run(call, [token])[-1])
        self.require_open()
        assert position < self.context
        self._step_token[0, 0], self._step_position[0] = token, position
        return self._call(call, self._step_inputs, [token]).ravel()

    def feed_all(self, ids: Sequence[int]) -> Iterator[np.ndarray]:
        """Add tokens, yielding the logits after each in blocks [tokens, vocabulary], each valid until the next."""
        call = self.convention.score
        chunks = self._chunks(ids, call) if call else ((self.convention.step, [token]) for token in ids)
        for each, chunk in chunks:
            yield widen(self._run(each, chunk)[-len(chunk) :])

    def best(self, logits: np.ndarray) -> int:
        """The index of the highest of one token's logits. NaN is a fault, and argmax stops at the first."""
        index = int(logits.argmax())
        if not math.isfinite(logits.item(index)):
            self._spoilt = True
            raise ModelError(
                f"{self.program.path} gave logits that are NaN or infinite. The file is damaged, or its "
                "arithmetic overflows: download it again, or export it in fp32 or at another quantization."
            )
        return index

    def _chunks(self, ids: Sequence[int], call: Call) -> Iterator[tuple[Call, Sequence[int]]]:
        if call.position_type is None:
            yield call, ids
            return
        preferred = max(call.fewest, _EVERY_ROW_CHUNK if call.every_row else _PREFILL_CHUNK)
        size, done = min(call.most, self.convention.chunk, preferred), 0
        while done < len(ids):
            short_tail = self._prefers_long and 0 < len(ids) - done - size <= SHORT_CALL
            chunk = ids[done : -SHORT_CALL - 1 if short_tail else done + size]
            fits = len(chunk) >= call.fewest
            yield (call, chunk) if fits else (self.convention.step, chunk[:1])
            done += len(chunk) if fits else 1

    def _run(self, call: Call, ids: Sequence[int]) -> np.ndarray:
        """One call. Returns logits [rows, vocabulary] in the model's own type, the last row for the last token."""
        self.require_open()
        start, end = len(self.tokens), len(self.tokens) + len(ids)
        assert end <= self.capacity
        if call.position_type is None:
            # Attention is causal, so padding on the right changes nothing before it.
            inputs = [np.array([[*self.tokens, *ids, *[0] * (call.fewest - end)]], call.token_type)]
        else:
            positions = np.arange(start, end if call.every_position else start + 1, dtype=call.position_type)
            inputs = [np.array([ids], call.token_type), positions]
        if call.embedder:
            inputs[0] = self.runtime.run(call.embedder, inputs[:1])[0].copy()
        return self._call(call, inputs, ids).reshape(-1, call.vocab_size)[:end]

    def _call(self, call: Call, inputs: list[np.ndarray], ids: Sequence[int]) -> np.ndarray:
        self._settled, self._written = False, max(self._written, len(self.tokens) + len(ids))
        logits = self.runtime.run(call.method, inputs)[0]
        if len(ids) > SHORT_CALL and self._from_long == len(self.tokens):
            self._from_long += len(ids)
        self.tokens += ids
        self._settled = True
        return logits
