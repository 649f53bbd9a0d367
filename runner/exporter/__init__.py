"""A Hugging Face checkpoint to an ExecuTorch .pte, written directly: no tracing and no torch.

export.py has the steps in order. They use these packages, each of which imports only those above it:

    network/     what a model computes, as layers of blocks
    families/    from a config.json to such a network
    reading/     from a checkpoint's files to the network's tensors
    quantizing/  from float tensors to 4 or 8 bits
    writing/     streams those into the file
    recording/   turns the network's operations into the file's methods
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.exporter.file_names import ADAPTER_FILES, MODULES, WEIGHT_FILES
from runner.exporter.progress import ReportProgress
from runner.exporter.recipe import CACHE_TYPES, QUANTS, CalibrationData, Recipe
from runner.files import read_object
from runner.program.format import FORMAT_VERSION

__all__ = [
    "ADAPTER_FILES",
    "CACHE_TYPES",
    "FORMAT_VERSION",
    "MODULES",
    "QUANTS",
    "WEIGHT_FILES",
    "Recipe",
    "check_config",
    "export_checkpoint",
    "is_embedding_model",
]

# A run from the cache imports this module but exports nothing, so the functions import the rest.


def is_embedding_model(folders: Sequence[Path], config: dict[str, Any]) -> bool:
    """Whether a checkpoint, with any adapter, has the modules of sentence-transformers or is an encoder."""
    from runner.exporter.families.bert import MODEL_TYPES

    return config.get("model_type") in MODEL_TYPES or any((folder / MODULES).is_file() for folder in folders)


def check_config(config: dict[str, Any], name: str, context: int | None = None) -> None:
    """Raise ModelError if a checkpoint with this config.json cannot be exported. `name` is for the message."""
    from runner.exporter.families.architectures import fit_context, read_architecture, text_settings

    fit_context(read_architecture(text_settings(config, name)), context, name)


def export_checkpoint(
    folder: Path,
    out_dir: Path,
    *,
    quant: str | None = None,
    context: int | None = None,
    base: Path | None = None,
    calibrate: bool = False,
    calibration_data: CalibrationData | None = None,
    kv: str = Recipe.kv,
    source: str = "",
    progress: ReportProgress | None = None,
) -> Path:
    """Write model.pte and the tokenizer's files into a new or empty folder, and return the .pte's path.

    With `base`, `folder` is a LoRA adapter for it. `progress` gets the parameters written so far and their total.
    """
    folders = [Path(folder), *([Path(base)] if base else [])]
    if is_embedding_model(folders, read_object(folders[-1] / "config.json")):
        from runner.exporter.embedding_export import export_embedding as export
    else:
        from runner.exporter.export import export_language_model as export
    return export(folders, Path(out_dir), Recipe(quant, context, calibrate, kv, calibration_data), source, progress)
