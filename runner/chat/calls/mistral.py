"""Mistral's calls. Ministral 3 writes [TOOL_CALLS]f[ARGS]{...} for each, and older models one JSON list of them all."""

import hashlib
import json
import re
from collections.abc import Mapping

from runner.chat.calls.syntax import TemplateInput, json_list_rules, json_rule
from runner.chat.calls.tagged import TaggedCalls, lark_string, tag_rule
from runner.chat.messages import Message
from runner.chat.template import ChatTemplate
from runner.chat.tools import ToolCall, Toolset

OPEN, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_CALL = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)


class MistralCalls(TaggedCalls):
    opening = OPEN
    tags = OPEN, CALL_ID, ARGUMENTS

    @staticmethod
    def matches_template(template_source: str) -> bool:
        return OPEN in template_source and ARGUMENTS in template_source

    @classmethod
    def template_input(cls, messages: list[Message], toolset: Toolset, template: ChatTemplate) -> TemplateInput:
        return list(map(_with_short_ids, messages)), toolset.tools or None

    @classmethod
    def body_rules(cls, toolset: Toolset, special_tokens: Mapping[str, int]) -> str:
        call_id, arguments = (tag_rule(tag, special_tokens) for tag in (CALL_ID, ARGUMENTS))
        between = f"({call_id} /[A-Za-z0-9]{{9}}/)? {arguments}"
        choices = (f"{lark_string(name)} {between} arguments_{index}" for index, name in enumerate(toolset.allowed))
        rules = (f"arguments_{i}: {json_rule(toolset.schema(name))}\n" for i, name in enumerate(toolset.allowed))
        return f"body: {' | '.join(choices)}\n{''.join(rules)}"

    def _read(self, text: str, tagged: bool) -> list[ToolCall]:
        if call := _CALL.fullmatch(text):
            text = json.dumps({"name": call[1], "arguments": call[2]}) if call[2].strip() else ""
        return super()._read(text, tagged)


class MistralListCalls(MistralCalls):
    @staticmethod
    def matches_template(template_source: str) -> bool:
        return OPEN in template_source

    @classmethod
    def body_rules(cls, toolset: Toolset, special_tokens: Mapping[str, int]) -> str:
        return json_list_rules(toolset)


def _with_short_ids(message: Message) -> Message:
    """The templates refuse an id that is not nine letters or digits."""

    def short(given: object) -> str:
        return hashlib.sha256(str(given).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
