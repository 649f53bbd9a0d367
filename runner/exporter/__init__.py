"""A Hugging Face checkpoint to an ExecuTorch .pte, written directly: no tracing and no torch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from runner.exporter.recipe import CACHE_TYPES, DEFAULT_CONTEXT, QUANTS, CalibrationData, Recipe
from runner.files import read_object
from runner.program.format import FORMAT_VERSION

__all__ = [
    "CACHE_TYPES",
    "DEFAULT_CONTEXT",
    "FORMAT_VERSION",
    "QUANTS",
    "Recipe",
    "MODULES",
    "check_config",
    "export_checkpoint",
    "is_embedding_model",
]

MODULES = "modules.json"  # of sentence-transformers

# The files that hold the weights, or list their shards. The first that a folder has is the one.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# A run from the cache imports this module but exports nothing, so the functions import the rest.


def is_embedding_model(folders: Sequence[Path], config: dict[str, Any]) -> bool:
    """Whether a checkpoint, with any adapter, has the modules of sentence-transformers or is an encoder."""
    from runner.exporter.families.bert import MODEL_TYPES

    return config.get("model_type") in MODEL_TYPES or any((folder / MODULES).is_file() for folder in folders)


def check_config(config: dict[str, Any], name: str, context: int = DEFAULT_CONTEXT) -> None:
    """Raise ModelError if a checkpoint with this config.json cannot be exported. `name` is for the message."""
    from runner.exporter.export import fit_context
    from runner.exporter.families.architectures import read_architecture, text_settings

    fit_context(read_architecture(text_settings(config, name)), context, name)


def export_checkpoint(
    folder: Path,
    out_dir: Path,
    *,
    quant: str | None = None,
    context: int = DEFAULT_CONTEXT,
    base: Path | None = None,
    calibrate: bool = False,
    calibration_data: CalibrationData | None = None,
    kv: str = Recipe.kv,
    source: str = "",
    progress: Callable[[int, int], None] | None = None,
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
