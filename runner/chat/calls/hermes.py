"""Qwen's and SmolLM3's calls: <tool_call>\\n{"name": "f", "arguments": {...}}\\n</tool_call>, any number, amid text."""

import json
import re
from collections.abc import Mapping

from runner.chat.calls.lenient import read_calls
from runner.chat.calls.syntax import CallSyntax, Found, Shown, function_rules
from runner.chat.messages import Message
from runner.chat.reasoning import split_before
from runner.chat.template import ChatTemplate
from runner.chat.tools import ToolCall, Toolset

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_STRING_OR_TAG = re.compile(rf'"(?:[^"\\]|\\.?)*+"?|({CLOSE}|{OPEN})', re.DOTALL)
_TAG = re.compile(f"({CLOSE}|{OPEN})")


class HermesCalls(CallSyntax):
    tags = (OPEN, CLOSE)

    @staticmethod
    def suits(template_source: str) -> bool:
        return OPEN in template_source and "<function=" not in template_source and "<arg_key>" not in template_source

    @classmethod
    def show(cls, messages: list[Message], toolset: Toolset, template: ChatTemplate) -> Shown:
        # SmolLM3's template ignores `tool_calls`, but the model must still see what it asked for.
        if "tool_calls" not in template.source(bool(toolset.tools)):
            messages = list(map(with_calls_in_content, messages))
        return messages, toolset.tools or None

    @classmethod
    def grammar(cls, toolset: Toolset, special_tokens: Mapping[str, int]) -> str:
        opening, closing = (f"<[{special_tokens[tag]}]>" if tag in special_tokens else f'"{tag}"' for tag in cls.tags)
        lazy = "" if OPEN in special_tokens else "[lazy]"
        more = '("\\n" call)*' if toolset.parallel else ""
        return (
            f"calls: call {more}\n"
            f"call: {opening} rest\n"
            f'rest: "\\n" function "\\n" {closing}\n'
            "anything: (head rest)* TEXT\n"
            f"head{lazy}: TEXT {opening}\n"
            "TEXT: /(.|\\n)*/\n" + function_rules(toolset, "arguments")
        )

    def __init__(self, toolset: Toolset) -> None:
        super().__init__(toolset)
        self._held = ""
        self._after_call = False  # whitespace there is layout, not text

    def _scan(self, text: str, last: bool) -> Found:
        self._held += text
        shown = ""
        calls: list[ToolCall] = []
        while True:
            if self._after_call:
                self._held = self._held.lstrip()
                self._after_call = not self._held
            before, opened, rest = self._held.partition(OPEN)
            if not opened:
                ready, self._held = (self._held, "") if last else split_before(self._held, OPEN)
                return shown + ready, calls
            shown += before.rstrip()
            self._held = self._held[len(before.rstrip()) :]
            if (cut := _cut_call(rest, last)) is None:
                return shown, calls
            body, after = cut
            found = read_calls(body, self._toolset, tagged=True)
            calls += found
            shown += "" if found else self._held.removesuffix(after)
            self._held, self._after_call = after, bool(found)


def _cut_call(text: str, last: bool) -> tuple[str, str] | None:
    """A call's body and what follows it. It ends at a tag outside any JSON string, or else with the reply."""
    tag = next((found for found in _STRING_OR_TAG.finditer(text) if found[1]), None)
    if tag is None and last:
        tag = _TAG.search(text)  # a stray quote hid it
    if tag is None:
        return (text, "") if last else None
    return text[: tag.start()], text[tag.end() if tag[1] == CLOSE else tag.start() :]


def with_calls_in_content(message: Message) -> Message:
    calls = message.get("tool_calls", ())
    written = [f"{OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CLOSE}" for call in calls]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *written]))}
