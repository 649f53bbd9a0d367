"""The options that constrain a reply to valid tool calls."""

from collections.abc import Mapping
from dataclasses import replace

from runner.chat.calls.syntax import CallSyntax, json_rule
from runner.chat.tools import Toolset
from runner.errors import InputError
from runner.generation import Options

_PLAIN_WORDS = r"[^<{\[`\s][^<]*"  # no call can be read from them


def constrain_calls(
    options: Options, toolset: Toolset, syntax: type[CallSyntax], special_tokens: Mapping[str, int]
) -> Options:
    if options.regex is not None or options.grammar is not None:
        raise InputError("tools cannot be used together with a regex or a grammar. Choose one.")
    if toolset.required:
        start = "calls"
    elif options.json_schema is not None:
        start = f"calls | answer\nanswer: {json_rule(options.json_schema)}"
    elif toolset.strict or syntax.untrained:
        start = "anything"
    else:
        return options
    return replace(options, json_schema=None, grammar=f"start: {start}\n{syntax.grammar(toolset, special_tokens)}")


def retry_options(
    options: Options, toolset: Toolset, syntax: type[CallSyntax], special_tokens: Mapping[str, int]
) -> Options | None:
    """For a second try, after a reply that only repeated calls which were answered. None if there is no other reply."""
    if not toolset.answered:
        return None
    if not toolset.required:
        return options if options.json_schema is not None else replace(options, regex=_PLAIN_WORDS)
    used = {name for name, _ in toolset.answered}
    unused = {name: function for name, function in toolset.allowed.items() if name not in used}
    return constrain_calls(options, replace(toolset, allowed=unused), syntax, special_tokens) if unused else None
