"""Reads the body of a request. A parameter that would change the answer is honoured or refused, never ignored."""

import json
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from runner.chat.messages import plain_data
from runner.generation import Options
from runner.server.errors import ApiError

# Named as in Options. Those after `stop` are not OpenAI's.
_OPTIONS = (
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "regex", "grammar"),
)
_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "service_tier", "prediction"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
)
# What we lack, with the value that asks for none of it. Many clients send those.
_NEUTRAL = {"n": 1, "best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}
_KINDS = {bool: "true or false", dict: "an object", str: "text", int: "a whole number"}
_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions


@dataclass(frozen=True, kw_only=True)
class Request:
    options: Options
    stream: bool
    include_usage: bool


@dataclass(frozen=True, kw_only=True)
class ChatRequest(Request):
    messages: Any  # these two are checked by Chat.prepare
    settings: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(Request):
    prompt: str | list[int]
    echo: bool


class _Fields:
    """A body's parameters. Each is taken once, so that whatever is left at the end is unknown. Null is absent."""

    def __init__(self, body: bytes) -> None:
        try:
            found = json.loads(body, parse_constant=_no_constant)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The request's body is not valid JSON: {error}.") from None
        if not isinstance(found, dict):
            raise ApiError(400, "The request's body must be a JSON object.")
        self._left = {name: value for name, value in plain_data(found, "The request").items() if value is not None}

    def take(self, name: str, kind: type | None = None, default: Any = None) -> Any:
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if kind and type(value) is not kind:
            _refuse(name, f"must be {_KINDS[kind]}, not {reprlib.repr(value)}")
        return value

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if name in _NEUTRAL and value != _NEUTRAL[name]:
                _refuse(name, f"is supported only as {json.dumps(_NEUTRAL[name])}", "unsupported_value")
            if name not in _NEUTRAL and name not in _WITHOUT_EFFECT:
                _refuse(name[:100], "is not supported by this server. Leave it out", "unsupported_parameter")


def read_chat_request(body: bytes, make_options: Callable[..., Options]) -> ChatRequest:
    fields = _Fields(body)
    messages = fields.take("messages")
    if messages is None:
        _refuse("messages", "is required")
    wanted, alternatives = fields.take("logprobs", bool), fields.take("top_logprobs", int, 0)
    if alternatives and not wanted:
        _refuse("top_logprobs", "needs logprobs to be true")
    own = {"logprobs": alternatives if wanted else None, "max_tokens": fields.take("max_completion_tokens", int)}
    arguments = fields.take("chat_template_kwargs", dict, {})
    effort = fields.take("reasoning_effort", str)
    if effort == "none":
        arguments["enable_thinking"] = False
    elif effort is not None:
        _refuse("reasoning_effort", 'is supported only as "none". Leave it out to let the model reason')
    settings = {
        "tools": fields.take("tools"),
        "tool_choice": fields.take("tool_choice"),
        "parallel_tool_calls": fields.take("parallel_tool_calls", bool, True),
        "chat_template_kwargs": arguments,
    }
    return ChatRequest(messages=messages, settings=settings, **_common(fields, make_options, own))


def read_completion_request(body: bytes, make_options: Callable[..., Options]) -> CompletionRequest:
    fields = _Fields(body)
    prompt = fields.take("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]  # a batch of one
    if not (isinstance(prompt, str) or isinstance(prompt, list) and all(type(token) is int for token in prompt)):
        _refuse("prompt", "must be one text or one list of token ids")
    echo, logprobs = fields.take("echo", bool, False), fields.take("logprobs", int)
    if echo and logprobs is not None:
        _refuse("echo", "cannot be used with logprobs: the prompt's tokens are not scored")
    own = {"logprobs": logprobs, "max_tokens": fields.take("max_tokens", int, _COMPLETION_MAX_TOKENS)}
    return CompletionRequest(prompt=prompt, echo=echo, **_common(fields, make_options, own))


def _common(fields: _Fields, make_options: Callable[..., Options], own: dict[str, Any]) -> dict[str, Any]:
    given = {name: fields.take(name) for name in _OPTIONS}
    given["logit_bias"] = _logit_bias(fields.take("logit_bias", dict))
    given["json_schema"] = _schema(fields.take("response_format", dict))
    given |= {name: value for name, value in own.items() if value is not None}
    stream = fields.take("stream", bool, False)
    include_usage = fields.take("stream_options", dict, {}).get("include_usage") is True
    fields.refuse_the_rest()
    return {"options": make_options(**given), "stream": stream, "include_usage": include_usage}


def _logit_bias(bias: dict[str, Any] | None) -> dict[int, Any] | None:
    try:
        return None if bias is None else {int(token): amount for token, amount in bias.items()}
    except ValueError:
        _refuse("logit_bias", "must have token ids as its keys")


def _schema(response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's spelling
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    _refuse(
        "response_format",
        'must be {"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}}',
    )


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _refuse(name: str, why: str, code: str | None = None) -> NoReturn:
    raise ApiError(400, f"{name} {why}.", param=name, code=code)
