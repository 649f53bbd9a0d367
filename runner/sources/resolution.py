"""What a MODEL or TOKENIZER argument stands for."""

import os
from dataclasses import replace
from pathlib import Path, PurePosixPath

from runner.errors import ModelError
from runner.exporter.recipe import DEFAULT_CONTEXT
from runner.files import describe_foreign_file
from runner.program.format import Job
from runner.sources import layout
from runner.sources.checkpoint import CheckpointSource, Name, Recipe, holds_checkpoint, not_an_adapter
from runner.sources.layout import ModelFiles, Progress
from runner.sources.locations import Folder, Location, existing_path, open_repository
from runner.sources.store import cached_export

_LISTED_PROGRAMS = 30


def resolve(
    name_or_path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quant: str | None = None,
    context: int | None = None,
    runtime: str | None = None,
    job: Job | None = None,
    base: Name | None = None,
    progress: Progress | None = None,
) -> ModelFiles:
    """The files of a .pte, a folder or a Hub name, downloaded and exported if need be.

    `runtime` is the one that will load it. Native chooses the context as it loads, so one export serves them all.
    With no runtime, the caller wants the file itself to have that context. A checkpoint that cannot do `job` is
    refused before its weights are downloaded.
    """
    # The default context shares the default export, so it must not change where an embedding model cuts its texts.
    recipe = Recipe.of(quant, None if runtime == "native" or context == DEFAULT_CONTEXT else context)
    has_options = quant is not None or context is not None or base is not None
    path = existing_path(name_or_path)
    if path and not path.is_dir():
        data = path.with_suffix(".ptd")
        files = ModelFiles(path, path.parent, (data,) if path.suffix == ".pte" and data.is_file() else ())
    else:
        location, file = (Folder.open(path), None) if path else open_repository(name_or_path, revision, progress)
        if not file and (not layout.programs(location.files) or (has_options and holds_checkpoint(location))):
            checkpoint = CheckpointSource.open(location, progress, base=base)
            files = replace(cached_export(checkpoint, recipe, progress, context, job), from_checkpoint=True)
            checkpoint.remember()
        else:
            files = _exported_already(location, file)
        files = replace(files, source=location.name)
    if base is not None and not files.from_checkpoint:
        raise not_an_adapter(name_or_path)
    fixed = {} if files.from_checkpoint else {"quant": quant, "context": None if runtime else context}
    notices = [f"{name_or_path} is already exported, so its {name} cannot be changed." for name in fixed if fixed[name]]
    if path and revision is not None:
        notices.append(f"{name_or_path} is a path, so the revision {revision!r} is not used.")
    return replace(files, notices=(*files.notices, *notices))


def _exported_already(location: Location, file: str | None) -> ModelFiles:
    program = _choose_program(location, file)
    data = layout.data_files(location.files, program)
    folder = layout.tokenizer_folder(location.files, program)
    location.fetch([*layout.tokenizer_files(location.files, folder), program, *data])
    location.remember()
    return ModelFiles(
        location.folder / program, location.folder / folder, tuple(location.folder / name for name in data)
    )


def _choose_program(location: Location, file: str | None) -> str:
    programs = layout.programs(location.files)
    if file in programs:
        return file
    if not programs:
        raise ModelError(f"{location.name} has no .pte file {file}. Give the name {location.name} alone to export it.")
    if len(programs) == 1 and not file:
        return programs[0]
    problem = f"has no .pte file {file}" if file else f"holds {len(programs)} .pte files"
    prefix = location.name if isinstance(location, Folder) else location.repo
    choices = ", ".join(f"{prefix}/{name}" for name in programs[:_LISTED_PROGRAMS])
    raise ModelError(f"{location.name} {problem}. Name one: {choices}{', ...' * (len(programs) > _LISTED_PROGRAMS)}")


def resolve_tokenizer(name_or_path: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A tokenizer's file or folder. Of a Hub repository, only the tokenizer and its settings are downloaded."""
    if path := existing_path(name_or_path):
        return path
    repository, file = open_repository(name_or_path, revision, None)
    if file and file not in repository.files:
        raise ModelError(f"{repository.name} has no file {file}. Give the name {repository.repo} alone.")
    if file and not file.endswith(".pte"):
        target = file
        names = [file, *layout.tokenizer_files(repository.files, str(PurePosixPath(file).parent))]
    else:
        target = layout.tokenizer_folder(repository.files, file or layout.CONFIG)
        names = layout.tokenizer_files(repository.files, target)
        if not any(name.endswith(layout.TOKENIZERS) for name in names):
            raise ModelError(f"{repository.name} has none of {', '.join(layout.TOKENIZERS)}. Give a tokenizer's path.")
    repository.fetch(names)
    repository.remember()
    return repository.folder / target


def find_checkpoint(
    name_or_path: str | os.PathLike[str],
    revision: str | None,
    progress: Progress | None,
    *,
    refresh: bool = False,
    base: Name | None = None,
) -> CheckpointSource:
    path = existing_path(name_or_path)
    if path is None:
        repository, file = open_repository(name_or_path, revision, progress, refresh=refresh)
        if not file:
            return CheckpointSource.open(repository, progress, refresh, base)
    elif path.is_dir():
        return CheckpointSource.open(Folder.open(path), progress, refresh, base)
    kind = (path and describe_foreign_file(path)) or "one file"
    raise ModelError(f"{name_or_path} is {kind}, not a checkpoint. Give a Hugging Face folder or an org/name.")


def resolve_checkpoint(
    name_or_path: str | os.PathLike[str], revision: str | None = None, progress: Progress | None = None
) -> tuple[Path, Path | None]:
    """A checkpoint's folder, downloaded but not exported; and its base's folder if it is a LoRA adapter."""
    checkpoint = find_checkpoint(name_or_path, revision, progress)
    checkpoint.fetch()
    checkpoint.remember()
    return checkpoint.location.folder, checkpoint.base.location.folder if checkpoint.base else None
