"""Where a run of the model ends within a chat reply: at a stop string in the answer, or when reasoning has to."""

from collections.abc import Sequence

from runner.chat.prompt import REPLY_TAGS
from runner.chat.reasoning import ReasoningParser
from runner.generation.stopping import StopStrings


class ReplyStops(StopStrings):
    """The caller's stop strings apply to the answer alone. The template's end of turn applies anywhere."""

    def __init__(
        self,
        strings: Sequence[str],
        end_of_turn: str | None,
        reasoning_parser: ReasoningParser | None,
        reasoning_tokens: float,
        pause_before_answer: bool,
    ) -> None:
        super().__init__(strings)
        self._end_of_turn = StopStrings([end_of_turn] if end_of_turn else [])
        self._reasoning_parser, self._tokens_left = reasoning_parser, reasoning_tokens
        self._pause_before_answer = pause_before_answer
        self._undecided = ""  # the start of the reply, until it is clear whether it opens reasoning
        self._paused = False

    @property
    def owes_answer(self) -> bool:
        """If the run has ended, only its reasoning has, and another must write the answer."""
        return self._paused or self._pause_before_answer

    def begin_answer(self) -> str:
        """Get ready for that run. Gives the tag that closes the reasoning, unless the model wrote it."""
        assert self._reasoning_parser
        closing = self._reasoning_parser.markers.closing if self._reasoning_parser.thinking else ""
        self._reasoning_parser.push(closing)
        self.found = self._paused = self._pause_before_answer = self._end_of_turn.found = False
        return closing

    def push(self, text: str, special: str | None = None) -> str:
        if special is not None and special in REPLY_TAGS:  # some tokenizers count the tags that we parse as special
            text, special = text + special, None
        shown = self._pass(self._end_of_turn.push(text), special)
        if self._end_of_turn.found and not self.found:
            shown += self.flush()
            self.found = True
        elif self._reasoning_parser and self._reasoning_parser.thinking:
            self._tokens_left -= 1
            self.found = self._paused = self._tokens_left <= 0
        return shown

    def flush(self) -> str:
        shown = self._pass(self._end_of_turn.flush(), None)
        undecided, self._undecided = self._undecided, ""
        return shown if self.found else shown + super().push(undecided) + super().flush()

    def _pass(self, text: str, special: str | None) -> str:
        """Reasoning passes as it is, tags and all, for the reply's own parser. The answer meets the stop strings."""
        reasoning_parser = self._reasoning_parser
        if reasoning_parser is None:
            return super().push(text, special)
        _, answer = reasoning_parser.push(text)
        text, self._undecided = self._undecided + text, ""
        if reasoning_parser.undecided and self.names(special):  # a reply that opens with that token does not reason
            self._reasoning_parser = None
            return super().push(text, special)
        if reasoning_parser.undecided:
            self._undecided = text
            return ""
        if reasoning_parser.thinking:
            return text
        before = text.removesuffix(answer)
        if self._pause_before_answer:
            self.found = True
            return before
        return before + super().push(answer, special)
