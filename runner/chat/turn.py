"""One reply, checked and encoded, and ready to run on the generate loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from runner.chat.prompt import REPLY_TAGS
from runner.chat.reasoning import THINK_CLOSE, ReasoningParser
from runner.chat.reply import ChatPiece, ChatResult, collect_reply, sort_pieces
from runner.chat.tools import CallParser, Toolset
from runner.generation import Engine, Options, Piece, Stats

Cancelled = Callable[[], bool] | None


@dataclass(frozen=True, kw_only=True)
class Turn:
    engine: Engine
    prompt_ids: list[int]
    options: Options
    stop_ids: tuple[int, ...]
    toolset: Toolset
    call_parser: type[CallParser]
    starts_in_reasoning: bool  # the prompt ends with <think>
    may_reason: bool
    notices: tuple[str, ...]

    def stream(self, cancelled: Cancelled = None) -> Iterator[ChatPiece]:
        if self.starts_in_reasoning and self.options.constrained:
            pieces = self._reason_then_answer(cancelled)
        else:
            pieces = self._generate(self.prompt_ids, self.options, cancelled)
        thoughts = ReasoningParser(self.starts_in_reasoning) if self.may_reason else None
        return sort_pieces(pieces, thoughts, self.call_parser(self.toolset), self.notices)

    def complete(self) -> ChatResult:
        return collect_reply(self.prompt_ids, self.stream())

    def _generate(self, ids: list[int], options: Options, cancelled: Cancelled) -> Iterator[Piece]:
        # Special tokens are left out of the text, but some tokenizers count the tags that we parse among them.
        special = self.engine.tokenizer.special_tokens
        keep = any(tag in special for tag in REPLY_TAGS)
        pieces = self.engine.stream(ids, options, extra_stop_ids=self.stop_ids, cancelled=cancelled, keep_special=keep)
        if not keep:
            return pieces
        others: dict[int | None, str] = {id: token for token, id in special.items() if token not in REPLY_TAGS}
        return (replace(piece, text=piece.text.removesuffix(others.get(piece.token_id, ""))) for piece in pieces)

    def _reason_then_answer(self, cancelled: Cancelled) -> Iterator[Piece]:
        """Free reasoning, then the constrained answer, as two runs. The second finds the first in the cache."""
        tokenizer = self.engine.tokenizer
        free = replace(self.options, json_schema=None, regex=None, grammar=None, stop=(THINK_CLOSE,))
        thought: list[int] = []
        for last in self._generate(self.prompt_ids, free, cancelled):
            if last.token_id is not None:
                thought.append(last.token_id)
            if not last.finish_reason:
                yield last
        assert last.stats
        if THINK_CLOSE in tokenizer.decode(thought, skip_special_tokens=False):
            ids = self.prompt_ids + thought + tokenizer.encode_parts([("\n\n", True)])
        else:  # it ended its turn while still reasoning
            ids = self.prompt_ids + thought[:-1] + tokenizer.encode_parts([(f"\n{THINK_CLOSE}\n\n", True)])
        budget = min(self.engine.context - len(ids), (self.options.max_tokens or self.engine.context) - len(thought))
        if last.finish_reason != "stop" or budget < 1:
            yield replace(last, finish_reason="length") if last.finish_reason == "stop" else last
            return
        yield replace(last, text=last.text + THINK_CLOSE, finish_reason=None, stats=None)
        for piece in self._generate(ids, replace(self.options, max_tokens=budget), cancelled):
            yield replace(piece, stats=_joined(last.stats, piece.stats)) if piece.stats else piece


def _joined(first: Stats, second: Stats) -> Stats:
    return replace(
        first,
        generated_tokens=first.generated_tokens + second.generated_tokens,
        decode_ms=first.decode_ms + second.prefill_ms + second.decode_ms,
        sampling_ms=first.sampling_ms + second.sampling_ms,
        drafted_tokens=first.drafted_tokens + second.drafted_tokens,
        accepted_tokens=first.accepted_tokens + second.accepted_tokens,
    )
