"""A checkpoint's tensors under Llama's names, checked against what its architecture needs."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runner.errors import ModelError
from runner.exporter.adapter import Adapter
from runner.exporter.architectures import ATTENTION, MLP, Architecture, describe, text_settings
from runner.exporter.settings import Settings
from runner.exporter.tensors import Rows, Tensor, read_folder, require_floats, row_blocks
from runner.files import read_object

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm"
FUSED = {"self_attn.qkv_proj": ATTENTION[:3], "mlp.gate_up_proj": MLP[:2]}
UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")
MULTIMODAL_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Checkpoint:
    config: Settings
    model: Architecture
    tensors: dict[str, Tensor]
    tied: bool  # by the tensors' contents, whatever the config says

    def weight(self, module: str) -> Tensor:
        return self.tensors[f"{module}.weight"]

    @property
    def vocab_size(self) -> int:
        return self.weight(EMBEDDING).shape[0]

    @property
    def parameters(self) -> int:
        return count_parameters(self.model, self.vocab_size, self.tied)


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}."


def weight_shapes(model: Architecture, vocab_size: int) -> Shapes:
    """The shape of each module that has a matrix."""
    layer = _matrix_shapes(model)
    layers = {layer_prefix(i) + name: shape for i in range(len(model.layers)) for name, shape in layer.items()}
    return layers | dict.fromkeys((EMBEDDING, HEAD), (vocab_size, model.width))


def count_parameters(model: Architecture, vocab_size: int, tied: bool) -> int:
    return sum(map(math.prod, expected_shapes(model, vocab_size).values())) - tied * vocab_size * model.width


def open_checkpoint(folder: Path, adapter_folder: Path | None = None) -> Checkpoint:
    config = text_settings(read_object(folder / "config.json"), str(folder / "config.json"))
    model = describe(config)
    adapter = Adapter(adapter_folder) if adapter_folder else None
    tensors: dict[str, Tensor] = {}
    for stored_name, tensor in read_folder(folder).items():
        if name := _rename(stored_name):
            require_floats(tensor)
            tensors[name] = tensor

    embedding, head = f"{EMBEDDING}.weight", f"{HEAD}.weight"
    if model.tied and (stored := tensors.get(embedding) or tensors.get(head)):  # either may be the copy that was saved
        tensors = {embedding: stored, head: stored} | tensors
    if adapter:
        tensors = adapter.apply(tensors, _rename)
        if model.tied and adapter.keeps_tie and embedding in tensors:
            tensors[head] = tensors[embedding]

    # A fine-tune may resize the vocabulary and leave vocab_size as it was, so the tensor decides.
    rows = tensors[embedding].shape[:1] if embedding in tensors else ()
    _check(adapter_folder or folder, tensors, expected_shapes(model, max((1, *rows))))
    if model.fused:
        _split_fused(model, tensors)
    return Checkpoint(config, model, tensors, _equal(tensors[embedding], tensors[head]))


def _rename(name: str) -> str | None:
    return None if UNUSED.fullmatch(name) else MULTIMODAL_PREFIX.sub("", name)


def _matrix_shapes(model: Architecture) -> Shapes:
    width, inner, q, kv = model.width, model.mlp_width, model.heads * model.head_dim, model.kv_heads * model.head_dim
    shapes = [(q, width), (kv, width), (kv, width), (width, q), (inner, width), (inner, width), (width, inner)]
    return dict(zip(ATTENTION + MLP, shapes, strict=True))


def expected_shapes(model: Architecture, vocab_size: int) -> Shapes:
    modules = _matrix_shapes(model)
    biases = {f"{name}.bias": modules[name][:1] for name in model.biased}
    if model.fused:
        for name, parts in FUSED.items():
            modules[name] = (sum(modules.pop(part)[0] for part in parts), model.width)
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] * model.output_norms
    modules |= dict.fromkeys(norms, (model.width,))
    modules |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"] * model.qk_norm, (model.head_dim,))
    layer = {f"{name}.weight": shape for name, shape in modules.items()} | biases
    return {
        f"{EMBEDDING}.weight": (vocab_size, model.width),
        **{layer_prefix(i) + name: shape for i in range(len(model.layers)) for name, shape in layer.items()},
        f"{FINAL_NORM}.weight": (model.width,),
        f"{HEAD}.weight": (vocab_size, model.width),
    }


def _check(folder: Path, tensors: dict[str, Tensor], expected: Shapes) -> None:
    way_out = "Check that config.json and the weights belong together and are complete."
    if missing := _some(name for name in expected if name not in tensors):
        raise ModelError(f"{folder}: missing tensor {missing}. {way_out}")
    if unexpected := _some(name for name in tensors if name not in expected):
        raise ModelError(f"{folder}: unexpected tensor {unexpected}, which an export would ignore. {way_out}")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise ModelError(f"{folder}: tensor {name!r} has shape {tensors[name].shape}, not {shape}. {way_out}")


def _some(names: Iterable[str]) -> str:
    found = list(names)
    more = f" and {len(found) - 3} more" if len(found) > 3 else ""
    return ", ".join(map(repr, found[:3])) + more


def _split_fused(model: Architecture, tensors: dict[str, Tensor]) -> None:
    shapes = _matrix_shapes(model)
    for prefix in map(layer_prefix, range(len(model.layers))):
        for name, parts in FUSED.items():
            whole, first = tensors.pop(f"{prefix}{name}.weight"), 0
            for part in parts:
                tensors[f"{prefix}{part}.weight"] = Rows(whole, first, shapes[part])
                first += shapes[part][0]


def _equal(a: Tensor, b: Tensor) -> bool:
    return a is b or all(np.array_equal(a.read(*rows), b.read(*rows)) for rows in row_blocks(a))
