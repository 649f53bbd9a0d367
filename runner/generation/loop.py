"""The one generate loop."""

from collections.abc import Callable, Collection, Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from runner.generation.options import Options
from runner.generation.results import Logprob, Piece, Stats
from runner.generation.sampling import Sampler, describe
from runner.generation.session import Session
from runner.generation.speculation import Speculator
from runner.generation.stopping import StopStrings
from tokenizer import Tokenizer

if TYPE_CHECKING:
    from runner.generation.constraints import Constraint


class Reply:
    """One generation, from a checked prompt to its last piece.

    The session is locked for one token at a time, never across a yield. So a stream that is dropped holds nothing,
    and one that finds that another has used the cache meanwhile feeds its own tokens again.
    """

    def __init__(
        self,
        session: Session,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        options: Options,
        *,
        stop_ids: Collection[int],
        constraint: "Constraint | None",
        cancelled: Callable[[], bool] | None,
        keep_special: bool,
    ) -> None:
        self._session, self._options, self._cancelled = session, options, cancelled
        self._stop_ids, self._constraint = stop_ids, constraint
        self._ids = list(prompt_ids)
        self._prompt_tokens = len(prompt_ids)
        self._end = min(session.context, len(prompt_ids) + (options.max_tokens or session.context))
        self._vocab_size = min(tokenizer.vocab_size, session.vocab_size)
        self._sampler = Sampler(options, prompt_ids, self._vocab_size)
        self._takes_best = self._sampler.is_argmax and constraint is None
        self._speculator = Speculator(session) if options.speculate and session.can_speculate else None
        self._decoder = tokenizer.stream_decoder(prompt_ids, skip_special_tokens=not keep_special)
        self._stop_strings = StopStrings(options.stop)
        self._mark = object()  # stands for this reply in `session.user`, without keeping it alive
        self._reused = 0
        self._prefill_s = self._decode_s = self._sampling_s = 0.0

    def pieces(self) -> Iterator[Piece]:
        while True:
            started, first = perf_counter(), len(self._ids) == self._prompt_tokens
            with self._session.lock:
                logits = self._next_logits(first)
                token, logprob = (None, None) if logits is None else self._choose(logits)
            text, reason = ("", "cancelled") if token is None else self._accept(token)
            if reason:
                text, reason = self._flush(text, reason)
            if first:
                self._prefill_s = perf_counter() - started
            else:
                self._decode_s += perf_counter() - started
            yield Piece(text, token, logprob, reason, self._stats() if reason else None)
            if reason:
                return

    def _next_logits(self, first: bool) -> np.ndarray | None:
        """The logits after all the ids so far, or None if the caller has lost interest."""
        session = self._session
        session.require_open()
        if self._cancelled and self._cancelled():
            return None
        if session.user is self._mark:
            if self._speculator:
                return self._speculator.step(self._ids, room=self._end - len(self._ids) - 1)
            return session.step(self._ids[-1])
        session.user = self._mark
        if self._speculator:
            self._speculator.forget()
        kept = session.keep_prefix(self._ids) if self._options.reuse_prefix or not first else session.rewind(0)
        if first:
            self._reused = kept
        return session.feed(self._ids[kept:], self._cancelled)

    def _choose(self, logits: np.ndarray) -> tuple[int, Logprob | None]:
        started = perf_counter()
        token = best = self._session.best(logits)
        if not self._takes_best or best >= self._vocab_size:
            token = self._sampler.choose(logits, self._constraint.allowed() if self._constraint else None)
        alternatives = self._options.logprobs
        logprob = None if alternatives is None else describe(logits, best, token, alternatives, self._vocab_size)
        self._sampling_s += perf_counter() - started
        return token, logprob

    def _accept(self, token: int) -> tuple[str, str | None]:
        """The text that the token lets out, and the reason to finish if there is one."""
        self._ids.append(token)
        if token in self._stop_ids:
            return "", "stop"
        complete = self._constraint is not None and self._constraint.advance(token)
        text = self._stop_strings.push(self._decoder.push(token))
        if complete or self._stop_strings.found:
            return text, "stop"
        return text, "length" if len(self._ids) == self._end else None

    def _flush(self, text: str, reason: str) -> tuple[str, str]:
        """Add what was held back, which may yet complete a stop string."""
        if not self._stop_strings.found:
            text += self._stop_strings.push(self._decoder.flush()) + self._stop_strings.flush()
        return text, "stop" if self._stop_strings.found else reason

    def _stats(self) -> Stats:
        return Stats(
            prompt_tokens=self._prompt_tokens,
            reused_tokens=self._reused,
            generated_tokens=len(self._ids) - self._prompt_tokens,
            prefill_ms=1000 * self._prefill_s,
            decode_ms=1000 * self._decode_s,
            sampling_ms=1000 * self._sampling_s,
            drafted_tokens=self._speculator.drafted if self._speculator else 0,
            accepted_tokens=self._speculator.accepted if self._speculator else 0,
        )
