"""From a picture's file to the first token against transformers and llama.cpp, and the answer against transformers'."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
from PIL import Image, ImageOps

from ._drivers import Child
from ._encoders import FILE, median_ratio, peer_python_option, print_table, spread, start_worker, threads_option
from ._measures import OURS

MODEL, TORCH = "HuggingFaceTB/SmolVLM-256M-Instruct", "transformers"
QUESTION, ANSWER_TOKENS = "Describe this picture.", 32
TILE, COLUMNS = 512, 4  # the model's processor makes the longer side four tiles long


@click.command("images", context_settings={"show_default": True})
@click.argument("picture", type=FILE)
@threads_option
@click.option("--rounds", type=click.IntRange(1, 20), default=3)
@click.option("--rows", type=click.IntRange(1, COLUMNS), default=1, help="Of tiles. The picture is cropped to fit.")
@click.option("--gguf", "ggufs", type=(FILE, FILE), multiple=True, help="A model and its mmproj for llama-cpp-python.")
@peer_python_option
@click.option("--fidelity/--no-fidelity", default=True, help="Also compare the answers, at fp32 and at the default.")
def command(
    picture: Path,
    threads: int,
    rounds: int,
    rows: int,
    ggufs: list[tuple[Path, Path]],
    peer_python: Path,
    fidelity: bool,
) -> None:
    """Ask SmolVLM-256M about PICTURE. Every engine reads the same JPEG, and cuts the same tiles from it."""
    with ExitStack() as stack:
        warm_up, *files = _variants(picture, rows, rounds + 1, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        engines = {
            OURS: start_worker(stack, "OurViewer", threads, MODEL),
            TORCH: start_worker(stack, "TorchViewer", threads, MODEL),
        }
        for model, projector in ggufs:
            worker = start_worker(stack, "LlamaCppViewer", threads, model, projector, python=peer_python)
            engines[f"llama.cpp, {model.stem} and {projector.stem}"] = worker
        # Answering warms the first two up.
        answers = {name: engines[name].ask("answer", warm_up, QUESTION, ANSWER_TOKENS) for name in (TORCH, OURS)}
        for name in engines.keys() - answers.keys():
            engines[name].ask("time", warm_up, QUESTION)
        click.echo(f"{rows * COLUMNS + 1} tiles, {threads} threads, {rounds} rounds\n")
        _time(engines, files)
        if fidelity:
            exact = start_worker(stack, "OurViewer", threads, MODEL, "fp32")
            answers[f"{OURS}, fp32"] = exact.ask("answer", warm_up, QUESTION, ANSWER_TOKENS)
            _compare(answers)


def _variants(picture: Path, rows: int, count: int, folder: Path) -> list[str]:
    """Each has another quality, so that no tile of one round can be in a cache from the round before."""
    with Image.open(picture) as opened:
        cropped = ImageOps.fit(opened.convert("RGB"), (COLUMNS * TILE, rows * TILE))
    files = [str(folder / f"{number}.jpg") for number in range(count)]
    for number, file in enumerate(files):
        cropped.save(file, quality=95 - number)
    return files


def _time(engines: dict[str, Child], files: list[str]) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    tokens = {}
    for file in files:
        for name, engine in engines.items():
            taken, tokens[name] = engine.ask("time", file, QUESTION)
            seconds[name].append(taken)
    rows = ([name, tokens[name], spread(found), median_ratio(found, seconds[OURS])] for name, found in seconds.items())
    print_table(["Engine", "Prompt tokens", "Seconds to the first token", f"{OURS} against it"], rows)


def _compare(answers: dict[str, tuple[list[int], list[int], str]]) -> None:
    prompt, reply, _ = answers[TORCH]
    rows = []
    for name, (its_prompt, its_reply, text) in answers.items():
        same = next((at for at, (a, b) in enumerate(zip(reply, its_reply, strict=False)) if a != b), len(its_reply))
        rows.append([name, "yes" if its_prompt == prompt else "no", f"{same} of {len(reply)}", " ".join(text.split())])
    print_table(["Engine", "The same prompt", "The same first tokens", "Its greedy answer"], rows)
