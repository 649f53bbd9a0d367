"""The steps of an export, in order."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from runner.errors import ModelError
from runner.exporter import DEFAULT_CONTEXT, check_options
from runner.exporter.architectures import Architecture
from runner.exporter.calibration import Calibration, sample_tokens
from runner.exporter.checkpoint import Checkpoint, open_checkpoint
from runner.exporter.companions import copy_companions
from runner.exporter.container import Container
from runner.exporter.graph import CHUNK, build_methods
from runner.exporter.plan import metadata_plan
from runner.exporter.precision import choose_kinds, default_quant
from runner.exporter.weights import WeightWriter
from runner.program.format import Declaration, LayerState
from tokenizer import TokenizerError

MAX_THREADS = 8  # past this the interpreter's lock is the limit


@dataclass(frozen=True)
class Recipe:
    quant: str | None
    context: int
    calibrate: bool
    source: str


def fit_context(model: Architecture, context: int, name: str) -> int:
    """The default context shrinks to what the model was trained on; any other that is too long is refused."""
    limit = model.rope.max_context
    if context > limit and context != DEFAULT_CONTEXT:
        raise ModelError(
            f"{name}: a context of {context:,} is past {model.rope.limit_setting} ({limit:,}). "
            f"Use --context {limit} or less."
        )
    return min(context, limit)


def _declaration(model: Architecture) -> Declaration:
    layers = [LayerState(model.kv_heads, model.head_dim, layer.window) for layer in model.layers]
    return Declaration(model.rope.max_context, layers)


def export(folders: list[Path], out_dir: Path, recipe: Recipe, progress: Callable[[int, int], None] | None) -> Path:
    """`folders` is a checkpoint, or an adapter and then its base."""
    check_options(recipe.quant, recipe.context, recipe.calibrate)
    checkpoint = open_checkpoint(folders[-1], folders[0] if len(folders) > 1 else None)
    context = fit_context(checkpoint.model, recipe.context, checkpoint.config.name)
    out_dir.mkdir(parents=True, exist_ok=True)
    if any(out_dir.iterdir()):
        raise ModelError(f"{out_dir} is not empty. Export to a new folder.")
    partial = out_dir / "model.pte.partial"
    try:
        _write(checkpoint, folders, partial, recipe, context, progress)
    except TokenizerError as error:
        raise ModelError(str(error)) from error
    return partial.replace(out_dir / "model.pte")


def _write(
    checkpoint: Checkpoint,
    folders: list[Path],
    path: Path,
    recipe: Recipe,
    context: int,
    progress: Callable[[int, int], None] | None,
) -> None:
    model = checkpoint.model
    quant = recipe.quant or ("q4" if recipe.calibrate else default_quant(checkpoint))
    tokenizer, stop_ids = copy_companions(folders, checkpoint.config, path.parent)
    if recipe.calibrate and not tokenizer:
        raise ModelError(f"{folders[0]} has no tokenizer to read the calibration text with. Add its tokenizer.json.")
    calibration = None
    if quant != "fp32":
        calibration = Calibration(checkpoint, sample_tokens(tokenizer, checkpoint.vocab_size, recipe.calibrate))
    metadata = {
        "get_max_seq_len": min(CHUNK, context),
        "get_max_context_len": context,
        "get_bos_id": checkpoint.config.token_ids("bos_token_id")[:1],
        "get_eos_ids": stop_ids,
        "get_vocab_size": checkpoint.vocab_size,
        "get_n_layers": len(model.layers),
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
        **_declaration(model).metadata(),
        "get_llama_main_source": recipe.source.encode(errors="surrogateescape")[:1024].decode(errors="ignore"),
        "get_llama_main_quant": quant + "-calibrated" * recipe.calibrate,
    }
    with path.open("xb") as file, ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
        container = Container(file, program_bytes=24576 + 8192 * len(model.layers) + 64 * len(stop_ids))
        writer = WeightWriter(checkpoint, choose_kinds(checkpoint, quant, recipe.calibrate), container, pool, progress)
        weights = writer.write(context, calibration, feedback=recipe.calibrate)
        plans = build_methods(model, weights, container, context)
        plans += [metadata_plan(name, value) for name, value in metadata.items() if value != []]
        container.finish(plans, weights.constant_segment, weights.constant_offsets)
