"""llama-main against llama.cpp and ExecuTorch's own runner: every speed and memory target, in one table."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import click

from runner.runtime import default_threads, read_bandwidth
from runner.sources import ModelFiles, disk, resolve
from runner.validation.bench import Machine

from ._chart import chart
from ._drivers import Driver, LlamaCpp, LlamaMain, Stock
from ._measures import LLAMA_CPP, MEASURES, OURS, STOCK, Row, Settings, Subject
from ._report import Results, describe, table

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)
_FIRST_MODEL_ONLY = ("python", "context")
_FOREIGN_MEASURES = ("prefill", "decode")


def _measure_names(ctx: click.Context, parameter: click.Parameter, text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if unknown := [name for name in names if name not in MEASURES]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(MEASURES)}.")
    return [name for name in MEASURES if name in names]


@click.command(context_settings={"show_default": True})
@click.option("--model", "models", type=(str, str), multiple=True, metavar="LABEL MODEL", help="A checkpoint or name.")
@click.option("--gguf", "ggufs", type=(str, _FILE), multiple=True, metavar="LABEL FILE", help="It, for llama.cpp.")
@click.option(
    "--stock-export",
    "stock_exports",
    type=(str, _FILE),
    multiple=True,
    metavar="LABEL FILE",
    help="It, from ExecuTorch's own exporter. Without one the stock runner gets our export.",
)
@click.option(
    "--foreign",
    type=(str, _FILE),
    multiple=True,
    metavar="LABEL FILE",
    help="Another exporter's .pte of the first model, to run on native and on stock.",
)
@click.option("--llama-cpp", type=click.Path(exists=True, path_type=Path), help="llama-bench, or its folder.")
@click.option("--measures", default=",".join(MEASURES), callback=_measure_names, help="Memory comes with two of them.")
@click.option(
    "--stock-measures",
    default="prefill,decode,start",
    callback=_measure_names,
    help="Those that the stock runner takes part in. At depth it has to prefill again for each round.",
)
@click.option("--rounds", type=_COUNT, default=3)
@click.option("--threads", type=_COUNT, default=default_threads)
@click.option("--quant", default="q4", help="Of our export; give llama.cpp the same width.")
@click.option("--context", type=_COUNT, default=2048)
@click.option("--prompt-tokens", type=_COUNT, default=512)
@click.option("--new-tokens", type=_COUNT, default=128)
@click.option("--depth", type=_COUNT, default=2000)
@click.option("--depth-tokens", type=_COUNT, default=32, help="Steps timed at that depth.")
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), required=True, help="A folder.")
def command(
    models: Sequence[tuple[str, str]],
    ggufs: Sequence[tuple[str, Path]],
    stock_exports: Sequence[tuple[str, Path]],
    foreign: Sequence[tuple[str, Path]],
    llama_cpp: Path | None,
    measures: list[str],
    stock_measures: list[str],
    output: Path,
    **options: Any,
) -> None:
    """Measure llama-main, llama.cpp and ExecuTorch's runner in turn, and write engines.json, .md and .svg.

    Results already in the folder are kept unless they are measured again, so a long benchmark can be run in parts.
    With no --model, the table and the chart are only redrawn. `python` and `context` run on the first model alone.
    """
    settings = Settings(**options)
    if unknown := {label for label, _ in (*ggufs, *stock_exports)} - dict(models).keys():
        raise click.UsageError(f"No --model has the label {min(unknown)!r}.")
    if (ggufs and not llama_cpp) or (foreign and not models):
        raise click.UsageError("--gguf needs --llama-cpp, and --foreign needs a --model for its tokenizer.")
    if "depth" in measures and settings.depth + settings.depth_tokens >= settings.context:
        raise click.UsageError("--depth and --depth-tokens must together be less than --context.")
    results = _earlier_results(output / "engines.json", settings.threads, must_match=bool(models))
    subjects = _subjects(models, dict(ggufs), dict(stock_exports), foreign, llama_cpp, settings)
    for number, subject in enumerate(subjects):
        chosen = [name for name in measures if number == 0 or name not in _FIRST_MODEL_ONLY]
        chosen = chosen if subject.name else [name for name in chosen if name in _FOREIGN_MEASURES]
        for row in _run(subject, chosen, stock_measures if subject.name else chosen, settings):
            results.add(row)
            _save(results, output)  # an interrupted run keeps what it has measured
    _save(results, output)
    click.echo(table(results))


def _earlier_results(path: Path, threads: int, must_match: bool) -> Results:
    earlier = Results.read(path) if path.exists() else None
    if earlier and not must_match:
        return earlier
    machine = Machine.measure(threads)
    if machine.read_gb_per_second is None:
        raise click.ClickException("The native runtime is not built here. Install llama-main with a C++ compiler.")
    if earlier and describe(earlier.machine) != describe(machine):
        raise click.ClickException(f"{path} was measured on {describe(earlier.machine)}. Give another folder.")
    return Results(machine, earlier.rows if earlier else [])


def _subjects(
    models: Sequence[tuple[str, str]],
    ggufs: dict[str, Path],
    stock_exports: dict[str, Path],
    foreign: Sequence[tuple[str, Path]],
    llama_cpp: Path | None,
    settings: Settings,
) -> list[Subject]:
    """Every export is made now, before anything is timed."""
    threads, subjects, folders = settings.threads, [], []
    for label, name in models:
        files = resolve(name, quant=settings.quant, context=settings.context)
        folders.append(files.folder)
        ours = LlamaMain(files, threads, [name, "--quant", settings.quant, "--context", settings.context])
        peers: dict[str, Driver] = {}
        if llama_cpp and label in ggufs:
            binary = llama_cpp / "llama-bench" if llama_cpp.is_dir() else llama_cpp
            peers[LLAMA_CPP] = LlamaCpp(binary.absolute(), ggufs[label], threads)
        peers[STOCK] = Stock(stock_exports.get(label, files.program), files.folder, threads)
        subjects.append(Subject(label, name, ours, peers, "its own" if label in stock_exports else OURS))
    for label, program in foreign:
        ours = LlamaMain(ModelFiles(program, folders[0]), threads)
        subjects.append(Subject(label, None, ours, {STOCK: Stock(program, folders[0], threads)}, "its own"))
    return subjects


def _run(subject: Subject, measures: list[str], stock_measures: list[str], settings: Settings) -> Iterator[Row]:
    with ExitStack() as stack:
        for driver in subject.drivers.values():
            stack.enter_context(closing(driver))
        for measure in measures:
            peers = {name: peer for name, peer in subject.peers.items() if name != STOCK or measure in stock_measures}
            started = perf_counter()
            for row in MEASURES[measure](replace(subject, peers=peers), settings):
                if row.measure == "decode":  # measured beside the rate that it is held against
                    row.details["read_gb_per_second"] = read_bandwidth(settings.threads)
                yield row
            click.echo(f"{subject.label}: {measure} took {perf_counter() - started:.0f} s", err=True)


def _save(results: Results, output: Path) -> None:
    disk.write(output / "engines.json", results.as_json())
    disk.write(output / "engines.md", table(results))
    disk.write(output / "engines.svg", chart(results))
