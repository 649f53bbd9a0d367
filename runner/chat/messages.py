"""Checks a conversation as callers give it, and brings it to the one shape that templates read."""

import json
from collections.abc import Mapping
from typing import Any

from runner.errors import InputError

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_MAX_MESSAGES = 10_000
_MAX_DEPTH = 64


def plain_data(value: Any, name: str, depth: int = 0) -> Any:
    """A copy of `value` made of JSON's types alone."""
    if depth > _MAX_DEPTH:
        raise InputError(f"{name} is nested more than {_MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InputError(f"{name} holds text that is not valid Unicode. Send it as UTF-8.") from None
        return value
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list | tuple):
        return [plain_data(item, name, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {plain_data(str(key), name): plain_data(item, name, depth + 1) for key, item in value.items()}
    raise InputError(f"{name} holds a {type(value).__name__}. Use only dicts, lists, text and numbers.")


def check_messages(messages: Any) -> list[Message]:
    """A copy in which every content is a string and every call's arguments are a dict."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('messages must be a list of one or more, such as [{"role": "user", "content": "Hi"}].')
    if len(messages) > _MAX_MESSAGES:
        raise InputError(f"There are {len(messages):,} messages, and the limit is {_MAX_MESSAGES:,}. Drop the oldest.")
    return [_check_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _check_message(given: Any, name: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f'{name} must be an object with "role" and "content".')
    message = {key: value for key, value in plain_data(given, name).items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{name}.role is {role!r:.40}. Use one of {', '.join(_ROLES)}.")
    for key in ("function_call", "audio"):
        if key in message:
            raise InputError(f"{name}.{key} is not supported. Use text content and tool_calls.")
    for key in ("reasoning_content", "name", "tool_call_id"):
        if not isinstance(message.get(key, ""), str):
            raise InputError(f"{name}.{key} must be text.")
    if "content" not in message and role != "assistant":
        raise InputError(f'{name} has no "content". Give it some text.')
    message |= {"role": _ROLES[role], "content": _text_of(message.get("content", ""), f"{name}.content")}
    if calls := message.pop("tool_calls", None):  # an empty list must go: templates test for the key
        if role != "assistant" or not isinstance(calls, list):
            raise InputError(f"{name}.tool_calls must be a list, in a message of the assistant.")
        message["tool_calls"] = [_check_call(call, f"{name}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _text_of(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"{name} must be text or a list of text parts.")
    for index, part in enumerate(content):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise InputError(f'{name}[{index}] is not {{"type": "text", "text": ...}}. This model takes only text.')
    return "".join(part["text"] for part in content)


def _check_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f'{name} must be {{"function": {{"name": ..., "arguments": ...}}}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's form; templates want the object
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f"{name}.function.arguments must be a JSON object.")
    return call | {"function": {"name": function["name"], "arguments": plain_data(arguments, name)}}
