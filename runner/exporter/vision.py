"""What a model that takes pictures adds to its export: the tower, and the settings of the checkpoint's processor."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.errors import ModelError
from runner.exporter.encoder_export import EncoderWriter
from runner.exporter.families.siglip import TOWER_PREFIXES, describe_tower
from runner.exporter.network.encoder import COLOURS, VisionEncoder
from runner.exporter.quantizing.precision import tower_quant
from runner.exporter.reading.checkpoint import Checkpoint, StoredModel, check_tensors
from runner.exporter.reading.tensors import Tensor
from runner.exporter.settings import Settings
from runner.exporter.writing.container import PteWriter
from runner.files import read_object
from runner.images.processor import LONGEST_EDGE, Processor
from tokenizer import Tokenizer

_Progress = Callable[[int, int], None] | None
# What transformers assumes for a key that the processor's files leave out.
_DEFAULT_TILE, _DEFAULT_EDGE, _LANCZOS = 364, 1456, 1
_MARKERS = {
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
}


def open_tower(checkpoint: Checkpoint) -> StoredModel[VisionEncoder]:
    model = checkpoint.model.tower
    assert model
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(TOWER_PREFIXES)}
    kernel = f"{model.patches.name}.weight"
    expected = describe_tower(checkpoint.config, multiple=1).stored() | {
        kernel: (model.width, COLOURS, *[model.patch_size] * 2)
    }
    check_tensors(Path(checkpoint.config.name).parent, tensors, expected)
    padded: dict[str, Tensor] = {name: _Padded(tensors[name], shape) for name, shape in model.stored().items()}
    return StoredModel(checkpoint.config, model, padded)


@dataclass(frozen=True)
class _Padded:
    """A tensor with zeros added to fill `shape`. A convolution's kernel becomes a matrix first."""

    stored: Tensor
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = self.stored.read(*(min(each, self.stored.shape[0]) for each in (start, stop)))
        if rows.ndim > 2:
            rows = rows.reshape(len(rows), -1)
        wanted = stop - start, *self.shape[1:]
        return np.pad(rows, [(0, size - found) for size, found in zip(wanted, rows.shape, strict=True)])


def write_tower(
    checkpoint: Checkpoint, quant: str, container: PteWriter, pool: Executor, progress: _Progress
) -> tuple[EncoderWriter, _Progress]:
    """Write its matrices. Also returns the decoder's `progress`, which goes on from the tower's."""
    stored, done = open_tower(checkpoint), 0
    total = stored.model.count_parameters() + checkpoint.model.count_parameters()

    def advance(parameters: int) -> None:
        nonlocal done
        done += parameters
        if progress:
            progress(done, total)

    writer = EncoderWriter(stored, tower_quant(quant), container, pool, advance)
    writer.write_matrices()
    return writer, progress and (lambda written, its_total: progress(total - its_total + written, total))


def read_processor(
    folders: list[Path], config: Settings, tower: VisionEncoder, tokenizer: Tokenizer | None
) -> Processor:
    """An adapter comes first in `folders`, and its files win."""
    whole, images = _processor_files(folders)
    if not images.flag("do_resize", True):
        raise images.unsupported("do_resize")
    tile_size = _edge(images, "max_image_size", _DEFAULT_TILE)
    if tile_size != tower.image_size:
        raise images.invalid("max_image_size", f"the tower's image_size, {tower.image_size}")
    if whole.count("image_seq_len", tower.tokens) != tower.tokens:
        raise whole.invalid("image_seq_len", f"the {tower.tokens} tokens that the tower gives for a tile")
    normalises = images.flag("do_normalize", True)
    processor = Processor(
        tile_size,
        tower.tokens,
        min(_edge(images, "size", _DEFAULT_EDGE), LONGEST_EDGE),
        images.flag("do_image_splitting", True),
        images.count("resample", _LANCZOS, least=0, most=5),
        images.number("rescale_factor", 1 / 255) if images.flag("do_rescale", True) else 1.0,
        _for_each_colour(images, "image_mean", 0) if normalises else [0.0] * COLOURS,
        _for_each_colour(images, "image_std", 1e-6) if normalises else [1.0] * COLOURS,
        *_marker_tokens(folders),
    )
    if tokenizer and (found := processor.image_id(tokenizer)) != config.get("image_token_id", found):
        raise config.invalid("image_token_id", f"the tokenizer's id for {processor.image_token}, {found}")
    return processor


def _processor_files(folders: list[Path]) -> tuple[Settings, Settings]:
    """The processor's settings, and those for pictures. Newer checkpoints keep both in one file."""
    for folder in folders:
        whole, images = (_settings(folder / f"{name}_config.json") for name in ("processor", "preprocessor"))
        images = whole.section("image_processor") if whole.get("image_processor") else images
        if images.values:
            return whole, images
    raise ModelError(
        f"{folders[0]} has no preprocessor_config.json, which says how to prepare a picture. "
        "Save the processor there too, with processor.save_pretrained."
    )


def _settings(path: Path) -> Settings:
    return Settings(read_object(path, missing_ok=True), str(path))


def _edge(images: Settings, key: str, default: int) -> int:
    return images.section(key).count("longest_edge") if images.get(key) else default


def _for_each_colour(images: Settings, key: str, least: float) -> list[float]:
    value = images.get(key, 0.5)
    values = value if isinstance(value, list) else [value] * COLOURS
    if len(values) != COLOURS or not all(type(each) in (int, float) and least <= each < 1e6 for each in values):
        raise images.invalid(key, f"three numbers of {least:g} or more")
    return list(map(float, values))


def _marker_tokens(folders: list[Path]) -> list[str]:
    """SmolVLM2's tokenizer may give them other names."""
    files = (_settings(folder / "tokenizer_config.json") for folder in folders)
    named = next((each.values for each in files if each.values), {})
    return [named[key] if isinstance(named.get(key), str) else default for key, default in _MARKERS.items()]
