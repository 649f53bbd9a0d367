"""Granite 3's calls: <|tool_call|> and then one JSON list of them all. Granite 4 writes those of hermes.py."""

import json
from collections.abc import Mapping

from runner.chat.calls.syntax import TemplateInput, json_list_rules
from runner.chat.calls.tagged import TaggedCalls, with_content
from runner.chat.messages import Message
from runner.chat.template import ChatTemplate
from runner.chat.tools import Toolset

OPEN = "<|tool_call|>"


class Granite3Calls(TaggedCalls):
    opening = OPEN
    tags = (OPEN,)

    @staticmethod
    def matches_template(template_source: str) -> bool:
        return OPEN in template_source and "<|start_of_role|>" in template_source

    @classmethod
    def template_input(cls, messages: list[Message], toolset: Toolset, template: ChatTemplate) -> TemplateInput:
        return list(map(_with_calls_in_content, messages)), toolset.tools or None

    @classmethod
    def body_rules(cls, toolset: Toolset, special_tokens: Mapping[str, int]) -> str:
        return json_list_rules(toolset)


def _with_calls_in_content(message: Message) -> Message:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return with_content(message, OPEN + json.dumps(functions, ensure_ascii=False)) if functions else message
