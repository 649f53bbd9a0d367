"""Writing a generation: text and JSON to stdout, notices to stderr."""

import json
import os
import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TextIO

from runner.errors import ReplyError

if TYPE_CHECKING:
    from runner.generation import Engine, Options, Stats
    from runner.generation.results import Result

# All control characters but tab and line feed. A terminal would obey them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# The halves of surrogate pairs, less those that stand for the bytes of a file's name.
_BROKEN = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")


def visible(text: str) -> str:
    """The text with its control characters spelt out."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))


def one_line(text: str) -> str:
    """`visible`, for a name or a message that must not break its line either."""
    return visible(text.replace("\r", "\\r").replace("\n", "\\n"))


def takes_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def write(text: str) -> None:
    """Write to stdout at once, as UTF-8 whatever the locale. A pipe or a file gets the exact text."""
    if text:
        shown = _BROKEN.sub("?", visible(text) if sys.stdout.isatty() else text)
        sys.stdout.buffer.write(shown.encode(errors="surrogateescape"))  # a path keeps the bytes of its name
        sys.stdout.buffer.flush()


def notify(*notices: str) -> None:
    for notice in notices:
        print(f"llama-main: {one_line(notice)}", file=sys.stderr, flush=True)


def report_ending(engine: "Engine", options: "Options", finish_reason: str | None, stats: "Stats") -> None:
    """Say so when the context ended a reply. One that was cut short of what its constraint asks for is a failure."""
    if finish_reason != "length":
        return
    if stats.generated_tokens == options.max_tokens:
        cause, way_out = f"it reached its limit of {options.max_tokens:,} tokens", "Raise --max-tokens."
    else:
        cause, way_out = f"this model holds {engine.context:,} tokens", engine.session.context_advice
    if options.constrained:
        raise ReplyError(
            f"The reply was cut short of what its {options.constraint_name} asks for, because {cause}. {way_out}"
        )
    if stats.generated_tokens != options.max_tokens:
        notify(f"The text stops here because {cause}. {way_out}")


def write_json(engine: "Engine", result: "Result", **extras: Any) -> None:
    """The one object of --json."""
    fields = {
        "text": result.text,
        "prompt_ids": result.prompt_ids,
        "token_ids": result.token_ids,
        "finish_reason": result.finish_reason,
        "runtime": engine.session.runtime.name,
        "stats": result.stats.as_dict(),
    }
    logprobs = {"logprobs": list(map(asdict, result.logprobs))} if result.logprobs else {}
    write(json.dumps(fields | logprobs | extras) + "\n")
