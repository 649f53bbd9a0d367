"""The tensors of an encoder: a BERT in a folder of its own, or the vision tower in a decoder's checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.exporter.families.bert import describe_bert
from runner.exporter.families.siglip import TOWER_PREFIXES, describe_tower
from runner.exporter.network.encoder import COLOURS, TextEncoder, VisionEncoder
from runner.exporter.reading.checkpoint import Checkpoint, StoredModel, check_tensors
from runner.exporter.reading.tensors import Tensor, read_folder, require_floats
from runner.exporter.settings import Settings

# The heads that only training uses, and buffers.
_BERT_UNUSED = re.compile(r"(pooler|cls|lm_head)\..*|embeddings\.(position|token_type)_ids")


def open_bert(folder: Path) -> StoredModel[TextEncoder]:
    config = Settings.read(folder / "config.json")
    model = describe_bert(config)
    tensors: dict[str, Tensor] = {}
    for stored_name, tensor in read_folder(folder).items():
        if not _BERT_UNUSED.fullmatch(name := _usual_bert_name(stored_name)):
            require_floats(tensor)
            tensors[name] = tensor
    check_tensors(folder, tensors, model.stored())
    return StoredModel(config, model, tensors)


def _usual_bert_name(name: str) -> str:
    """A checkpoint with a head has a prefix, and the oldest keep TensorFlow's names for a norm's tensors."""
    return re.sub(r"^(bert|roberta)\.", "", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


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
