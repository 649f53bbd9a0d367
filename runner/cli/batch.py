"""`llama-main batch`: a file of prompts to a file of replies."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.cache import key_of
from runner.cli.inputs import LineSource
from runner.cli.interrupts import exit_on_interrupt
from runner.cli.log import logging_to_stderr
from runner.cli.opening import model_name, open_chat, open_model
from runner.cli.options import (
    check_raw,
    image_tiles_option,
    model_options,
    parallel_option,
    sampling_options,
    system_option,
    template_options,
)
from runner.cli.output import notify
from runner.cli.progress import line_progress
from runner.errors import RunnerError
from runner.files import read_text

if TYPE_CHECKING:
    from runner.api import ServedModel
    from runner.api.bodies import Json

_NO_TEMPLATE = "This model has no chat template, so it continues each prompt as it is. --raw hides this notice."
_SPEED_ONLY = ("threads", "parallel", "speculate", "draft")  # a job may go on with other values of these


@click.command("batch")
@click.argument("model")
@click.argument("source", metavar="IN.jsonl")
@click.option("-o", "--output", metavar="OUT.jsonl", default="-", help="Where the results go.  [default: stdout]")
@system_option
@click.option("--raw", is_flag=True, help='Continue each "prompt" as it is, without the chat template.')
@template_options
@image_tiles_option
@sampling_options
@parallel_option
@model_options
def command(
    model: str, source: str, output: str, sampling: dict[str, Any], loading: dict[str, Any], **flags: Any
) -> None:
    """Answer a file of prompts, several at once. If the job is stopped, the same command finishes it.

    Each line of IN.jsonl has a "prompt" or "messages", and perhaps an "id" and parameters; or it is a line of OpenAI's
    batch format. Flags apply to every line that does not say otherwise.

    \b
      llama-main batch HuggingFaceTB/SmolLM2-360M-Instruct reviews.jsonl -o labels.jsonl --system "Name the mood."
    """
    check_raw(**flags)
    from runner.chat.sandbox import sandbox

    if not flags["raw"]:
        sandbox.start()  # first, so that it starts up beside the imports and the load
    from runner.batch.job import run_lines
    from runner.batch.lines import read_requests
    from runner.batch.results import ResultFile, open_results

    job_hash = _job_hash(model, sampling | loading | flags)
    with ExitStack() as stack:
        requests = stack.enter_context(closing(LineSource(source, output)))
        lines, total = requests.read(read_requests, 'one request on each line, such as {"prompt": "Hello"}')
        piped = nullcontext(ResultFile(sys.stdout.buffer, "The output", can_resume=False))
        results = stack.enter_context(piped if output == "-" else open_results(Path(output)))
        tally = _Tally(total)
        for result in results.resume(lines, job_hash):
            tally.count(result)
        if (first := next(lines, None)) is not None:
            served = _open_served(stack, model, sampling, loading, flags)
            stack.enter_context(exit_on_interrupt())
            new = run_lines(chain([first], lines), served, flags["raw"] or served.chat.template is None, job_hash)
            with logging_to_stderr(), closing(new):
                for result in tally.watching(new):
                    results.add(result)
    tally.conclude()


def _open_served(
    stack: ExitStack, model: str, sampling: dict[str, Any], loading: dict[str, Any], flags: dict[str, Any]
) -> "ServedModel":
    """Whatever is wrong with the flags or the model is said now, once, and not for each line."""
    from runner.api import ServedModel
    from runner.chat import Chat

    engine = stack.enter_context(closing(open_model(model, loading)))
    options = engine.options(**sampling)
    if options.constrained:
        engine.check_constraint(options)
    chat = Chat(engine, engine.folder) if flags["raw"] else open_chat(engine, flags["chat_template"], _NO_TEMPLATE)
    think, system = not flags["no_think"], flags["system"]
    return ServedModel(engine=engine, chat=chat, name=model_name(model), think=think, system=system, defaults=sampling)


def _job_hash(model: str, flags: dict[str, Any]) -> str:
    """A hash of the model's name and of every flag that can change a reply."""
    given = {name: value for name, value in flags.items() if name not in _SPEED_ONLY and value not in (None, [])}
    if os.path.isfile(given.get("chat_template", "")):  # a pipe can be read only once, so its name has to do
        given["chat_template"] = read_text(given["chat_template"])
    return key_of(os.path.realpath(model) if os.path.exists(model) else model, sorted(given.items()))


class _Tally:
    """Counts results, and tells the user."""

    def __init__(self, total: int | None) -> None:
        self._total, self._done, self._failed = total, 0, 0
        self._first_error = ""
        self._seconds: float | None = None

    def count(self, result: "Json") -> None:
        self._done += 1
        if error := result.get("error"):
            self._failed += 1
            self._first_error = self._first_error or error["message"]

    def watching(self, results: Iterator["Json"]) -> Iterator["Json"]:
        if self._done:
            notify(f"Going on after the {self._done:,} lines that are done.")
        started = time.monotonic()
        with line_progress(self._total, self._done) as advance:
            for result in results:
                yield result
                self.count(result)
                advance(1, f"{self._failed:,} failed" if self._failed else "")
        self._seconds = time.monotonic() - started

    def conclude(self) -> None:
        if self._failed:
            raise RunnerError(
                f'{self._failed:,} of {self._done:,} lines failed, and their results have an "error". '
                f"The first is: {self._first_error}"
            )
        when = "were already done" if self._seconds is None else f"are done, after {self._seconds:,.1f} s"
        notify(f"All {self._done:,} lines {when}.")
