"""What a chat turn hands back: a generation's pieces and result, sorted into reasoning, answer and tool calls."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from runner.chat.messages import Message
from runner.chat.reasoning import ReasoningParser
from runner.chat.tools import CallParser, ToolCall
from runner.generation import Piece, Result, collect

_ALL_REASONING = (
    "The reasoning used all {tokens:,} tokens, so there is no answer. Allow more tokens, "
    "or turn reasoning off (--no-think, or enable_thinking false in chat_template_kwargs)."
)


@dataclass(slots=True)
class ChatPiece(Piece):
    """One new token of a reply. `text` is the answer alone. A reply that ends with calls finishes as "tool_calls"."""

    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each comes whole
    notices: tuple[str, ...] = ()  # for the user: turns were dropped, or reasoning left no room for an answer


@dataclass(frozen=True, kw_only=True)
class ChatResult(Result):
    """A whole reply. `text` is the answer alone."""

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def message(self) -> Message:
        """The reply as a message, to append to the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}


def collect_reply(prompt_ids: Sequence[int], stream: Iterable[ChatPiece]) -> ChatResult:
    """Run a stream to its end."""
    pieces = list(stream)
    return ChatResult(
        **vars(collect(prompt_ids, pieces)),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=[call for piece in pieces for call in piece.tool_calls],
        notices=[notice for piece in pieces for notice in piece.notices],
    )


def sort_pieces(
    pieces: Iterable[Piece], thoughts: ReasoningParser | None, calls: CallParser, notices: tuple[str, ...]
) -> Iterator[ChatPiece]:
    """One ChatPiece for each piece. `notices` go with the first."""
    called = False
    for piece in pieces:
        finish = piece.finish_reason
        reasoning, answer = thoughts.push(piece.text) if thoughts else ("", piece.text)
        if finish and thoughts:
            last_reasoning, last_answer = thoughts.flush()
            reasoning, answer = reasoning + last_reasoning, answer + last_answer
            if finish == "length" and thoughts.only_reasoned and piece.stats:
                notices += (_ALL_REASONING.format(tokens=piece.stats.generated_tokens),)
        text, found = calls.push(answer)
        if finish:
            last_text, last_found = calls.flush()
            text, found = text + last_text, found + last_found
        if not calls.parallel:  # calls past the first are dropped
            found = [] if called else found[:1]
        called = called or bool(found)
        if called and finish == "stop":
            finish = "tool_calls"
        yield ChatPiece(text, piece.token_id, piece.logprob, finish, piece.stats, reasoning, tuple(found), notices)
        notices = ()
