"""A Hugging Face checkpoint to an ExecuTorch .pte, written directly: no tracing and no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.errors import InputError
from runner.program.format import FORMAT_VERSION, MAX_CONTEXT

DEFAULT_CONTEXT = 2048
QUANTS = ("q4", "q8", "fp32")

__all__ = ["DEFAULT_CONTEXT", "FORMAT_VERSION", "QUANTS", "check_config", "check_options", "export_checkpoint"]

# A run from the cache imports this module but exports nothing, so the functions import the rest.


def check_options(quant: str | None, context: int, calibrate: bool) -> None:
    """Raise InputError if no checkpoint could be exported with these."""
    if quant not in (None, *QUANTS):
        raise InputError(f"quant is {quant!r}, but must be one of {', '.join(QUANTS)}.")
    if type(context) is not int or not 2 <= context <= MAX_CONTEXT:
        raise InputError(f"context is {context!r}, but must be a whole number of tokens from 2 to {MAX_CONTEXT:,}.")
    if calibrate and quant not in (None, "q4"):
        raise InputError(f"calibrate improves 4-bit weights, but quant is {quant}. Use q4, or leave it out.")


def check_config(config: dict[str, Any], name: str, context: int = DEFAULT_CONTEXT) -> None:
    """Raise ModelError if a checkpoint with this config.json cannot be exported. `name` is for the message."""
    from runner.exporter.architectures import describe, text_settings
    from runner.exporter.export import fit_context

    fit_context(describe(text_settings(config, name)), context, name)


def export_checkpoint(
    folder: Path,
    out_dir: Path,
    *,
    quant: str | None = None,
    context: int = DEFAULT_CONTEXT,
    base: Path | None = None,
    calibrate: bool = False,
    source: str = "",
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Write model.pte and the tokenizer's files into a new or empty folder, and return the .pte's path.

    With `base`, `folder` is a LoRA adapter for it. `progress` gets the parameters written so far and their total.
    """
    from runner.exporter.export import Recipe, export

    folders = [Path(folder), *([Path(base)] if base else [])]
    return export(folders, Path(out_dir), Recipe(quant, context, calibrate, source), progress)
