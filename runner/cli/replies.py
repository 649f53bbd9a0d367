"""What `run`, `chat` and `serve` share: the template's flags, and showing a reply as it comes."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from runner.cli.inputs import argument_text
from runner.cli.output import notify, takes_colour, visible, write

if TYPE_CHECKING:
    from runner.chat import ChatPiece

system_option = click.option("--system", type=argument_text, metavar="TEXT", help="A system prompt.")


def template_options(command: Callable[..., Any]) -> Callable[..., Any]:
    template = click.Path(exists=True, dir_okay=False)
    command = click.option("--chat-template", type=template, help="A Jinja template, instead of the model's.")(command)
    return click.option("--no-think", is_flag=True, help="Ask a reasoning model to answer at once.")(command)


def template_arguments(no_think: bool) -> dict[str, Any]:
    return {"enable_thinking": False} if no_think else {}


def or_default(model: str | None) -> str:
    from runner.sources import DEFAULT_MODEL

    if model is None:
        notify(f"No model was named, so this is {DEFAULT_MODEL}.")
    return DEFAULT_MODEL if model is None else model


def show(pieces: Iterable["ChatPiece"], known: Iterable[str] = ()) -> Iterator["ChatPiece"]:
    """Pass pieces on, writing the answer to stdout, and the reasoning and any notice not yet `known` to stderr."""
    in_reasoning, last_text = False, ""
    for piece in pieces:
        notices = [notice for notice in piece.notices if notice not in known]
        if not piece.finish_reason:
            notify(*notices)
        if piece.reasoning:
            in_reasoning = True
            _write_aside(piece.reasoning)
        if in_reasoning and (piece.text or piece.finish_reason):
            in_reasoning = False
            _write_aside("\n\n")
        write(piece.text)
        last_text = piece.text or last_text
        if piece.finish_reason:
            write("" if last_text.endswith("\n") else "\n")
            notify(*notices)
        yield piece


def _write_aside(text: str) -> None:
    dim = takes_colour(sys.stderr)
    print(click.style(visible(text), dim=True) if dim else visible(text), end="", file=sys.stderr, flush=True)
