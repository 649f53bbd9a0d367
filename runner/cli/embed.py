"""`llama-main embed`: a file of texts to a file of vectors."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import click

from runner import disk
from runner.cli.inputs import LineSource, argument_text
from runner.cli.opening import open_embedding_model
from runner.cli.options import embedder_options
from runner.cli.output import notify
from runner.cli.progress import line_progress
from runner.embedding import Embedder, Style
from runner.embedding.inputs import FORMATS, TextLine, read_texts
from runner.embedding.outputs import EmbeddedTexts, write_json_lines, write_npy
from runner.errors import InputError


@click.command("embed")
@click.argument("model")
@click.argument("source", metavar="[FILE]", default="-")
@click.option(
    "-o", "--output", metavar="OUT", default="-", help="JSON Lines, or an array in OUT.npy.  [default: stdout]"
)
@click.option("--overwrite", is_flag=True, help="Replace OUT, once the new one is complete.")
@click.option("--format", "kind", type=click.Choice(FORMATS), help="Of FILE.  [default: by its name or its first line]")
@click.option("--field", metavar="KEY", default="text", help="The key of the text in JSON Lines.  [default: text]")
@click.option("--prompt", type=argument_text, metavar="TEXT", help="Put this before each text, as in 'query: '.")
@click.option("--prompt-name", metavar="NAME", help="Put one of the model's own prompts before each text.")
@click.option("--dimensions", type=int, metavar="N", help="Keep the first N numbers of each vector.")
@click.option(
    "--normalize/--no-normalize", default=None, help="Give vectors of length 1.  [default: as the model does]"
)
@click.option("--no-truncate", is_flag=True, help="Stop at a text that is too long, and do not cut it.")
@embedder_options
def command(model: str, source: str, output: str, loading: dict[str, Any], **flags: Any) -> None:
    """Turn each line of FILE, or of stdin, into a vector. A line is a text, or a JSON object with a "text".

    Results come in the order of the lines. Blank lines are passed over.

    \b
      llama-main embed sentence-transformers/all-MiniLM-L6-v2 notes.txt -o notes.npy
    """
    if source == "-" and sys.stdin.isatty():
        raise click.UsageError("There are no texts. Name a file of them, or pipe them in.")
    is_array = output.lower().endswith(".npy")
    with ExitStack() as stack:
        texts = stack.enter_context(closing(LineSource(source, output)))
        target = stack.enter_context(_open_output(output, flags["overwrite"]))
        parse = partial(read_texts, kind=flags["kind"], field=flags["field"])
        lines, total = texts.read(parse, "one text on each line")
        embedder = stack.enter_context(closing(open_embedding_model(model, loading)))
        style = embedder.style(*(flags[key] for key in ("prompt", "prompt_name", "dimensions", "normalize")))
        run = _EmbeddingRun(embedder, style, texts.name, truncate=not flags["no_truncate"])
        with line_progress(total) as advance:
            (write_npy if is_array else write_json_lines)(target, run.blocks(lines, advance))
    notify(*run.notices(is_array))


class _EmbeddingRun:
    """Keeps each vector with its line, and counts what the user should hear of."""

    def __init__(self, embedder: Embedder, style: Style, name: str, truncate: bool) -> None:
        self._embedder, self._style, self._name, self._truncate = embedder, style, name, truncate
        self._waiting: deque[dict[str, Any]] = deque()  # the records of texts that have no vector yet
        self._texts = self._cut = self._first_cut = self._last_line = 0
        self._started = time.monotonic()

    def blocks(self, lines: Iterable[TextLine], advance: Callable[[int], None]) -> Iterator[EmbeddedTexts]:
        for vectors in self._embedder.vectors(map(self._encode, lines), self._style):
            yield [self._waiting.popleft() for _ in vectors], vectors
            advance(len(vectors))

    def _encode(self, line: TextLine) -> list[int]:
        try:
            ids, was_cut = self._embedder.encode(line.text, self._style, self._truncate)
        except InputError as error:
            raise InputError(f"{self._name}, line {line.number:,}: {error}") from None
        self._waiting.append({"index": self._texts} | line.fields | {"truncated": was_cut})
        self._texts, self._cut, self._last_line = self._texts + 1, self._cut + was_cut, line.number
        self._first_cut = self._first_cut or line.number * was_cut
        return ids

    def notices(self, is_array: bool) -> Iterator[str]:
        if self._cut:
            yield self._embedder.cut_notice(self._cut, self._texts, f"line {self._first_cut:,}")
        if is_array and self._last_line > self._texts:
            yield f"Blank lines have no row, so the {self._texts:,} rows stand for the other lines, in order."
        yield f"Embedded {self._texts:,} text{'s' * (self._texts > 1)} in {time.monotonic() - self._started:,.1f} s."


@contextmanager
def _open_output(output: str, overwrite: bool) -> Iterator[BinaryIO]:
    if output == "-":
        yield sys.stdout.buffer
        return
    if not os.path.basename(output):
        raise InputError(f"The output {output!r} names no file. Give a name that ends in .jsonl or .npy.")
    if os.path.isfile(output) and not overwrite:
        raise InputError(f"{output} exists. Choose another name, or pass --overwrite.")
    try:
        with disk.output_file(Path(output)) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror or error}. Choose another place.") from None
