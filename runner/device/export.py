"""Exporting for an app: the model, held to a memory limit, and the tokenizer that goes with it."""

import os
from collections.abc import Callable
from pathlib import Path

from runner.device.memory import check_memory
from runner.errors import InputError, ModelError, RunnerError
from runner.exporter import Recipe
from runner.exporter.budget import Budget
from runner.program import read_program
from runner.sizes import parse_bytes
from runner.sources import Progress
from runner.sources.publish import publish
from runner.sources.store import PROGRAM
from runner.validation.subject import DEVICE_FOLDER, Subject


def export(
    name_or_path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quant: str | None = None,
    context: int | None = None,
    calibrate: bool = False,
    progress: Progress | None = None,
    kv: str | None = None,
    memory: int | str | None = None,
) -> Path:
    """Write a Hugging Face checkpoint or LoRA adapter as `output/model.pte`, with its tokenizer's files.

    `context` and `kv` ("fp32" or "q8") describe the cache that ExecuTorch's own runner gets. `memory`, in bytes or
    as in "1.5G", settles whichever of the two is left out.

    >>> export("HuggingFaceTB/SmolLM2-360M-Instruct", "smol", quant="q4")
    PosixPath('smol/model.pte')
    """
    budget = None if memory is None else Budget(_limit(memory), context, kv)
    return export_for_app(name_or_path, output, Recipe.of(quant, context, calibrate, kv), budget, revision, progress)


def export_for_app(
    name_or_path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    recipe: Recipe,
    budget: Budget | None,
    revision: str | None,
    progress: Progress | None,
    with_tokenizer: bool = False,
    say: Callable[[str], None] = lambda _: None,
) -> Path:
    """`say` hears what the user should know of the result."""

    def finish(stage: Path) -> None:
        if budget:
            say(_confirm_fit(stage, budget.limit))
        if with_tokenizer:
            for line in _add_device_folder(stage):
                say(line)

    return publish(name_or_path, output, recipe, budget, revision, progress, finish)


def _limit(memory: object) -> int:
    try:
        return parse_bytes(str(memory))
    except ValueError:
        raise InputError(f'memory is {memory!r}, but must be a number of bytes or an amount such as "1.5G".') from None


def _confirm_fit(stage: Path, limit: int) -> str:
    """The config settled the cache, but a fine-tune's tensors can be larger than its config says."""
    verdict = check_memory(Subject(read_program(stage / PROGRAM), stage), limit)
    if verdict.status == "fail":
        raise ModelError(f"The weights are larger than config.json says, and take {verdict.detail}. {verdict.remedy}")
    return f"It takes {verdict.detail}."


def _add_device_folder(stage: Path) -> list[str]:
    from runner.device.folder import write_device_folder

    try:
        return write_device_folder(stage, stage / DEVICE_FOLDER).lines()
    except RunnerError as error:  # the export is still good on the desktop
        return [f"There is no tokenizer for the device: {error}".replace(f"{stage}{os.sep}", "")]
