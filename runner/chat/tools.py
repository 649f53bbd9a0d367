"""Tool calls in the two forms that we read: how each is written, constrained and found in a stream of text.

Hermes (Qwen, SmolLM3):  <tool_call>\\n{"name": "f", "arguments": {...}}\\n</tool_call>, any number, after any text
Llama 3:                 {"name": "f", "parameters": {...}}, as the whole reply
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.chat.messages import Message, plain_data
from runner.chat.reasoning import split_before
from runner.errors import InputError
from runner.generation.options import JSON_LAYOUT

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
_MAX_TOOLS = 128
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = r"/(.|\n)*/"

ToolCall = dict[str, Any]  # OpenAI's shape: id, type, and function with a name and its arguments as JSON text


@dataclass(frozen=True)
class Toolset:
    """The tools of one request, and what the reply may do with them."""

    tools: list[dict[str, Any]]  # all of them, for the template
    allowed: dict[str, dict[str, Any]]  # the functions that may be called, by name
    required: bool
    parallel: bool

    @property
    def constrained(self) -> bool:
        return self.required or any(function.get("strict") for function in self.allowed.values())


def check_tools(tools: Any, choice: Any, parallel: bool) -> Toolset:
    tools = plain_data([] if tools is None else tools, "tools")
    if not isinstance(tools, list) or len(tools) > _MAX_TOOLS:
        raise InputError(f"tools must be a list of at most {_MAX_TOOLS}.")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = _function_of(tool, f"tools[{index}]")
        if function["name"] in functions:
            raise InputError(f"tools has two functions named {function['name']!r}. Rename one.")
        functions[function["name"]] = function
    if choice in (None, "auto", "none"):
        return Toolset(tools, {} if choice == "none" else functions, False, parallel)
    if not functions:
        raise InputError('tool_choice asks for a call, but there are no tools. Give some, or use "auto".')
    if choice == "required":
        return Toolset(tools, functions, True, parallel)
    chosen = choice.get("function") if isinstance(choice, Mapping) else None
    name = chosen.get("name") if isinstance(chosen, Mapping) else None
    if not isinstance(name, str) or name not in functions:
        raise InputError(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}} '
            f"with one of {', '.join(functions)}."
        )
    return Toolset(tools, {name: functions[name]}, True, False)


def _function_of(tool: Any, name: str) -> dict[str, Any]:
    # `transformers` also takes the bare function.
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or tool.get("type", "function") != "function":
        raise InputError(f'{name} must be {{"type": "function", "function": {{"name": ..., "parameters": ...}}}}.')
    if not isinstance(function.get("name"), str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", function["name"]):
        raise InputError(f"{name} needs a name of up to 128 letters, digits, dots, dashes and underscores.")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InputError(f'{name}.function.parameters must be a JSON schema of type "object".')
    return function


class CallParser:
    """Takes the calls out of a reply's text. What looks like a call but is not one stays text. This base finds none."""

    def __init__(self, toolset: Toolset) -> None:
        self._toolset = toolset
        self._held = ""

    @property
    def parallel(self) -> bool:
        return self._toolset.parallel

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        return text, []

    def flush(self) -> tuple[str, list[ToolCall]]:
        return "", []

    def _call(self, found: Any) -> ToolCall | None:
        name = found.get("name") if isinstance(found, dict) else None
        if not isinstance(name, str) or name not in self._toolset.allowed:
            return None
        arguments = found.get("arguments", found.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _parse_json(arguments)
        if not isinstance(arguments, dict):
            return None
        try:  # NaN, half a surrogate pair or endless nesting could not be sent back in the next request
            written = json.dumps(plain_data(arguments, name), ensure_ascii=False, allow_nan=False)
        except ValueError:
            return None
        function = {"name": name, "arguments": written}
        return {"id": f"call_{os.urandom(12).hex()}", "type": "function", "function": function}


class HermesCalls(CallParser):
    def __init__(self, toolset: Toolset) -> None:
        super().__init__(toolset)
        self._after_call = False

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        self._held += text
        shown = ""
        calls: list[ToolCall] = []
        while True:
            if self._after_call:
                self._held = self._held.lstrip()
                self._after_call = not self._held
            before, opened, rest = self._held.partition(CALL_OPEN)
            if not opened:
                ready, self._held = split_before(self._held, CALL_OPEN)
                return shown + ready, calls
            shown += before.rstrip()
            self._held = self._held[len(before.rstrip()) :]
            end = _end_of_call(rest)
            if end is None:
                return shown, calls
            after = rest[end + len(CALL_CLOSE) :]
            if call := self._call(_parse_json(rest[:end])):
                calls.append(call)
                self._after_call = True
            else:
                shown += self._held.removesuffix(after)
            self._held = after

    def flush(self) -> tuple[str, list[ToolCall]]:
        rest, self._held = self._held, ""
        call = self._call(_parse_json(rest.partition(CALL_OPEN)[2]))  # whole but for its closing tag
        return ("", [call]) if call else (rest, [])

    @staticmethod
    def grammar(toolset: Toolset, special_tokens: Mapping[str, int]) -> str:
        """Lark rules for `calls`, and for `anything`: free text in which each call is valid."""
        opening, closing = (
            f"<[{special_tokens[tag]}]>" if tag in special_tokens else f'"{tag}"' for tag in (CALL_OPEN, CALL_CLOSE)
        )
        lazy = "" if CALL_OPEN in special_tokens else "[lazy]"
        more = '("\\n" call)*' if toolset.parallel else ""
        return (
            f"calls: call {more}\n"
            f"call: {opening} rest\n"
            f'rest: "\\n" function "\\n" {closing}\n'
            "anything: (head rest)* TEXT\n"
            f"head{lazy}: TEXT {opening}\n"
            f"TEXT: {_ANY_TEXT}\n" + _function_rules(toolset, "arguments")
        )

    @staticmethod
    def write_into_content(message: Message) -> Message:
        """For a template that ignores `tool_calls` (SmolLM3's): the model must still see what it asked for."""
        written = [
            f"{CALL_OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_CLOSE}"
            for call in message.get("tool_calls", ())
        ]
        return message | {"content": "\n".join(filter(None, [message["content"], *written]))}


class LlamaCalls(CallParser):
    """The `<|python_tag|>` that may come first is a special token, so it is not in the text."""

    def __init__(self, toolset: Toolset) -> None:
        super().__init__(toolset)
        self._is_text = False

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        self._held += text
        self._is_text = self._is_text or self._held.lstrip()[:1] not in ("", "{")
        if not self._is_text:
            return "", []
        shown, self._held = self._held, ""
        return shown, []

    def flush(self) -> tuple[str, list[ToolCall]]:
        whole, self._held = self._held, ""
        calls, rest = [], whole.strip()
        while rest:
            try:
                found, end = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError):
                return whole, []
            if not (call := self._call(found)):
                return whole, []
            calls.append(call)
            rest = rest[end:].lstrip("; \n")
        return ("", calls) if calls else (whole, [])

    @staticmethod
    def grammar(toolset: Toolset, special_tokens: Mapping[str, int]) -> str:
        """One call only, which is all that Llama's template can write back."""
        rules = "calls: function\nanything: function | /[^{\\s](.|\\n)*/\n"
        return rules + _function_rules(toolset, "parameters")


def call_form(template_source: str) -> type[HermesCalls | LlamaCalls] | None:
    """The form that a template teaches its model, if we read it."""
    if CALL_OPEN in template_source and "<function=" not in template_source and "<arg_key>" not in template_source:
        return HermesCalls
    if "ipython" in template_source and '"parameters"' in template_source:
        return LlamaCalls
    return None


def json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({'x-guidance': JSON_LAYOUT, **schema})}"


def _function_rules(toolset: Toolset, arguments_key: str) -> str:
    # Each schema is a rule of its own, so that its "#/$defs/..." references still start from its root.
    choices, rules = [], []
    for index, (name, function) in enumerate(toolset.allowed.items()):
        opening = json.dumps(f'{{"name": "{name}", "{arguments_key}": ')
        choices.append(f'{opening} arguments_{index} "}}"')
        schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
        rules.append(f"arguments_{index}: {json_rule(schema)}\n")
    return f"function: {' | '.join(choices)}\n{''.join(rules)}"


def _end_of_call(text: str) -> int | None:
    """Where the first closing tag outside a JSON string starts."""
    for found in re.finditer(rf'"(?:[^"\\\n]|\\.?)*+"?|({CALL_CLOSE})', text):
        if found[1]:
            return found.start()
    return None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
