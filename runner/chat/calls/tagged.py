"""What the syntaxes share whose calls follow a tag, amid text."""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping

from runner.chat.calls.syntax import CallSyntax, TemplateInput, TextAndCalls
from runner.chat.messages import Message
from runner.chat.reasoning import split_before
from runner.chat.template import ChatTemplate
from runner.chat.tools import ToolCall, Toolset

JSON_STRING = r'"(?:[^"\\]|\\.?)*+"?'


class TaggedCalls(CallSyntax):
    opening: str
    closing: str | None = None  # without one, a call ends at the next or with the reply
    between = ""  # what the model writes between two calls
    quoted = JSON_STRING  # a pattern for a value, perhaps unfinished, inside which a tag is only text

    @classmethod
    @abstractmethod
    def body_rules(cls, toolset: Toolset, special_tokens: Mapping[str, int]) -> str:
        """Lark rules for `body`: what follows the opening tag, short of any closing one."""

    @classmethod
    def template_input(cls, messages: list[Message], toolset: Toolset, template: ChatTemplate) -> TemplateInput:
        return messages, toolset.tools or None

    @classmethod
    def grammar(cls, toolset: Toolset, special_tokens: Mapping[str, int]) -> str:
        opening = tag_rule(cls.opening, special_tokens)
        closing = tag_rule(cls.closing, special_tokens) if cls.closing else ""
        more = f"({lark_string(cls.between) if cls.between else ''} call)*" if toolset.parallel else ""
        return (
            f"calls: call {more}\n"
            f"call: {opening} body {closing}\n"
            + (f"anything: (head body {closing})* TEXT\n" if closing else f"anything: TEXT | head body {more}\n")
            + f"head{'' if cls.opening in special_tokens else '[lazy]'}: TEXT {opening}\n"
            "TEXT: /(.|\\n)*/\n" + cls.body_rules(toolset, special_tokens)
        )

    def __init__(self, toolset: Toolset) -> None:
        super().__init__(toolset)
        self._held = ""
        self._after_call = False  # whitespace there is layout, not text

    def _scan(self, text: str, last: bool) -> TextAndCalls:
        self._held += text
        shown = ""
        calls: list[ToolCall] = []
        while True:
            if self._after_call:
                self._held = self._held.lstrip()
                self._after_call = not self._held
            before, opened, rest = self._held.partition(self.opening)
            if not opened:
                ready, self._held = (self._held, "") if last else split_before(self._held, self.opening)
                return shown + ready, calls
            shown += before.rstrip()
            self._held = self._held[len(before.rstrip()) :]
            if (cut := self._cut_call(rest, last)) is None:
                return shown, calls
            body, after = cut
            found = self._read(body, tagged=True)
            calls += found
            shown += "" if found else self._held.removesuffix(after)
            self._held, self._after_call = after, bool(found)

    def _cut_call(self, text: str, last: bool) -> tuple[str, str] | None:
        """A call's body and what follows it. It ends at a tag outside any value, or else with the reply."""
        tags = "|".join(re.escape(tag) for tag in (self.closing, self.opening) if tag)
        tag = next((found for found in re.finditer(f"{self.quoted}|({tags})", text, re.DOTALL) if found[1]), None)
        if tag is None and last and self.closing:
            tag = re.search(f"({tags})", text)  # a stray quote hid it
        if tag is None:
            return (text, "") if last else None
        return text[: tag.start()], text[tag.end() if tag[1] == self.closing else tag.start() :]


def lark_string(text: str) -> str:
    """As a Lark string."""
    return json.dumps(text, ensure_ascii=False)


def tag_rule(tag: str, special_tokens: Mapping[str, int]) -> str:
    return f"<[{special_tokens[tag]}]>" if tag in special_tokens else lark_string(tag)


def with_content(message: Message, *written_calls: str) -> Message:
    """For a template that ignores `tool_calls`: the model must still see what it asked for."""
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *written_calls]))}
