"""Qwen3's, SmolLM3's and Granite 4's calls: <tool_call>\\n{"name": "f", "arguments": {...}}\\n</tool_call>."""

import json
from collections.abc import Mapping

from runner.chat.calls.syntax import TemplateInput, function_rules
from runner.chat.calls.tagged import TaggedCalls, with_content
from runner.chat.messages import Message
from runner.chat.template import ChatTemplate
from runner.chat.tools import Toolset

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class HermesCalls(TaggedCalls):
    tags = opening, closing = OPEN, CLOSE
    between = "\n"

    @staticmethod
    def matches_template(template_source: str) -> bool:
        return OPEN in template_source and "<function=" not in template_source and "<arg_key>" not in template_source

    @classmethod
    def template_input(cls, messages: list[Message], toolset: Toolset, template: ChatTemplate) -> TemplateInput:
        if "tool_calls" not in template.source(bool(toolset.tools)):  # SmolLM3's
            messages = list(map(with_calls_in_content, messages))
        return messages, toolset.tools or None

    @classmethod
    def body_rules(cls, toolset: Toolset, special_tokens: Mapping[str, int]) -> str:
        return 'body: "\\n" function "\\n"\n' + function_rules(toolset, "arguments")


def with_calls_in_content(message: Message) -> Message:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return with_content(message, *(f"{OPEN}\n{call}\n{CLOSE}" for call in calls))
