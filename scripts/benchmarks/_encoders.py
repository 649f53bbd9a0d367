"""What the benchmarks of embeddings and of images share: their workers, and their tables."""

import statistics
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import click

from ._drivers import Child
from ._targets import figure

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
threads_option = click.option("--threads", type=click.IntRange(1), default=2)
peer_python_option = click.option(
    "--peer-python", type=FILE, default=sys.executable, help="An environment with the peers other than PyTorch."
)


def start_worker(stack: ExitStack, engine: str, *arguments: object, python: object = sys.executable) -> Child:
    """`engine` is a class of _encoder_worker.py. It is idle while a rival is timed, and ends with the stack."""
    worker = Path(__file__).with_name("_encoder_worker.py")
    return stack.enter_context(closing(Child(python, "-P", worker, engine, *arguments)))


def spread(samples: Sequence[float]) -> str:
    return f"{figure(statistics.median(samples))} ({figure(min(samples))} to {figure(max(samples))})"


def median_ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Round by round, since neighbours in time meet the same noise."""
    return f"{statistics.median(a / b for a, b in zip(above, below, strict=True)):.2f}x"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (heading, ["---"] * len(heading), *rows):
        click.echo("| " + " | ".join(map(str, row)) + " |")
    click.echo()
