"""From a model's name to an engine. The commands use this without the Python API, and so without chat's imports."""

from collections.abc import Sequence
from os import PathLike, path
from typing import Any

from runner.errors import ModelError
from runner.exporter import DEFAULT_CONTEXT
from runner.generation import Engine
from runner.generation.context import checked_context
from runner.runtime import prefers_native
from runner.sources import ModelFiles, Progress, resolve, resolve_tokenizer
from runner.tuning import settle_kernels
from tokenizer import Tokenizer

_Path = str | PathLike[str]


def find_model(
    name_or_path: _Path,
    revision: str | None,
    quant: str | None,
    context: int | None,
    runtime: str,
    progress: Progress | None,
) -> ModelFiles:
    """The files that `open_engine` loads, downloaded and exported if need be."""
    context, runtime = checked_context(context), "native" if prefers_native(runtime) else "stock"
    return resolve(name_or_path, revision=revision, quant=quant, context=context, runtime=runtime, progress=progress)


def open_engine(
    name_or_path: _Path,
    *,
    tokenizer: Tokenizer | _Path | None = None,
    data_paths: Sequence[_Path] = (),
    revision: str | None = None,
    quant: str | None = None,
    context: int | None = None,
    runtime: str = "auto",
    prompt_cache: bool = False,
    draft: _Path | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Engine:
    """`runner.load` without the `Model` around it. `settings` are those of `Engine.open`."""
    files = find_model(name_or_path, revision, quant, context, runtime, progress)
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = files.folder if tokenizer is None else resolve_tokenizer(tokenizer)
    settle_kernels(runtime, threads)
    engine = Engine.open(
        files.program,
        tokenizer,
        data_paths=data_paths or files.data_paths,
        runtime=runtime,
        threads=threads,
        context=context,
        trained_context=files.from_checkpoint,
        save_prompts_as=(files.source or path.realpath(files.program)) if prompt_cache else None,
        **settings,
    )
    longest = engine.session.stepper.longest_context
    # As in `export`, the default context shrinks to what a model was trained for, and any other is refused.
    if files.from_checkpoint and context not in (None, DEFAULT_CONTEXT) and (context or 0) > longest:
        engine.close()
        raise ModelError(
            f"{name_or_path}: a context of {context:,} is past what the model was trained for. "
            f"Use --context {longest} or less."
        )
    engine.notices += files.notices
    if draft is not None:
        add_draft(engine, draft, threads, progress)
    return engine


def add_draft(engine: Engine, name_or_path: _Path, threads: int | None, progress: Progress | None = None) -> None:
    """A checkpoint is exported at 4 bits, since a draft's speed counts for more than its fidelity.

    If the draft cannot be used, the engine is closed.
    """
    try:
        files = resolve(name_or_path, quant="q4", progress=progress)
        engine.use_draft(Engine.open(files.program, files.folder, data_paths=files.data_paths, threads=threads))
    except BaseException:
        engine.close()
        raise
