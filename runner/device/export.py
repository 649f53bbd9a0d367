"""Exporting for an app: the model, held to a memory limit, and the tokenizer that goes with it."""

import os
from dataclasses import dataclass
from pathlib import Path

from runner.device.differences import EVERYDAY_CHARACTERS
from runner.device.folder import DEVICE_FOLDER, Wishes, rewrite_for, write_device_folder
from runner.device.memory import check_memory
from runner.device.releases import Need, Release, lacking, model_needs, oldest_with, parse_release, tokenizer_needs
from runner.errors import InputError, ModelError, RunnerError
from runner.exporter import Recipe
from runner.exporter.budget import Budget
from runner.program import read_program
from runner.program.format import NOTES_METADATA, embeds
from runner.sizes import parse_bytes
from runner.sources import Progress, resolve_tokenizer
from runner.sources.publish import publish
from runner.sources.store import PROGRAM
from runner.validation.corpus import read_corpus
from runner.validation.describe import generating_methods
from runner.validation.subject import ChatTokenizer, Subject


@dataclass(frozen=True)
class Order:
    """What to export. `release` is the app's ExecuTorch, and `with_tokenizer` asks for the device's tokenizer."""

    recipe: Recipe
    budget: Budget | None
    release: Release | None
    with_tokenizer: bool
    base: str | os.PathLike[str] | None = None  # for an adapter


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
    target: str | None = None,
    calibration_data: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Path:
    """Write a Hugging Face checkpoint or LoRA adapter as `output/model.pte`, with its tokenizer's files.

    `context` and `kv` ("fp32" or "q8") describe the cache that ExecuTorch's own runner gets. `memory`, in bytes or
    as in "1.5G", settles whichever of the two is left out. With `target`, an ExecuTorch release such as "1.2",
    `output/device/tokenizer.json` is written too, and a model that this release would get wrong is refused.
    `calibration_data` is a file of your own text or chats to calibrate on, and implies `calibrate`.
    `base` is an adapter's base model, if that is not where the adapter says.

    >>> export("HuggingFaceTB/SmolLM2-360M-Instruct", "smol", quant="q4")
    PosixPath('smol/model.pte')
    """
    budget = None if memory is None else Budget(_limit(memory), context, kv)
    release = None if target is None else parse_release(target)
    data = None if calibration_data is None else read_corpus(calibration_data).sequences
    order = Order(
        Recipe.of(quant, context, calibrate, kv, data), budget, release, with_tokenizer=release is not None, base=base
    )
    return export_for_app(name_or_path, output, order, revision, progress)[0]


def export_for_app(
    name_or_path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    order: Order,
    revision: str | None,
    progress: Progress | None,
) -> tuple[Path, list[str]]:
    """The .pte's path, and what the user should know of the result."""
    notices: list[str] = []

    def finish(stage: Path) -> None:
        notices.extend(read_program(stage / PROGRAM).metadata.get(NOTES_METADATA, ()))
        notices.extend(_confirm_operators(stage, order.release))
        if order.budget:
            notices.append(_confirm_fit(stage, order.budget.limit))
        if embeds(read_program(stage / PROGRAM)):
            notices.append("This is an embedding model. `llama-main inspect --android` says how an app calls it.")
        elif order.with_tokenizer:
            notices.extend(_add_device_folder(stage, order.release, progress))

    if order.release:
        _refuse_before_download(name_or_path, revision, order.release)
    return publish(name_or_path, output, order.recipe, order.budget, revision, progress, finish, order.base), notices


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


def _confirm_operators(stage: Path, release: Release | None) -> list[str]:
    needs = model_needs(generating_methods(Subject(read_program(stage / PROGRAM), stage)))
    if release and (missing := lacking(needs, release)):
        raise ModelError(
            f"ExecuTorch {release} cannot run this model: it lacks {'; '.join(map(str, missing))}. "
            f"Build the app on {oldest_with(needs)} or later, or use a model of another family."
        )
    return [f"The model needs {need}." for need in needs]


def _refuse_before_download(name_or_path: str | os.PathLike[str], revision: str | None, release: Release) -> None:
    """It is nearly always the tokenizer that stands in the way, and that is a small download."""
    try:
        result, _ = rewrite_for(ChatTokenizer(resolve_tokenizer(name_or_path, revision)), Wishes(release=release))
    except RunnerError:  # an adapter may use its base's. The export finds out, and words any error
        return
    _require(tokenizer_needs(result.spec, EVERYDAY_CHARACTERS), release)


def _add_device_folder(stage: Path, release: Release | None, progress: Progress | None) -> list[str]:
    try:
        folder = write_device_folder(stage, stage / DEVICE_FOLDER, Wishes(release=release), progress)
    except RunnerError as error:
        problem = f"There is no tokenizer for the device: {error}".replace(f"{stage}{os.sep}", "")
        if release:
            raise ModelError(problem) from None
        return [problem]  # the export is still good on the desktop
    if release is None:
        return folder.lines()
    if folder.comparison.everyday:
        raise ModelError(f"On the device, {folder.comparison.everyday[0]}. Leave the target out to export it even so.")
    _require(folder.needs, release)
    return folder.lines() + [
        f"For rare text, ExecuTorch {release} lacks {need}." for need in lacking(folder.needs, release)
    ]


def _require(needs: list[Need], release: Release) -> None:
    if missing := [str(need) for need in lacking(needs, release) if not need.rare]:
        raise ModelError(
            f"ExecuTorch {release} cannot be made to read this tokenizer rightly: it lacks {'; '.join(missing)}. "
            f"Build the app on {oldest_with(needs)} or later, or leave the target out and accept the difference."
        )
