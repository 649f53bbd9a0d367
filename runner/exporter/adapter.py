"""Merge a PEFT LoRA adapter into its base model's tensors as they are read."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import regex

from runner.errors import ModelError
from runner.exporter.settings import Settings
from runner.exporter.tensors import StoredTensor, Tensor, read_all, read_file, require_floats
from runner.files import read_object

UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "target_parameters",
    "arrow_config",
)
MERGE_FIRST = "Merge the adapter with PEFT's merge_and_unload() and export the result."
FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.weight)?")


@dataclass(frozen=True, eq=False)
class Merged:
    base: Tensor
    left: np.ndarray  # [rows, rank], already scaled
    right: np.ndarray  # [rank, columns]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.base.read(start, stop) + self.left[start:stop] @ self.right


class Adapter:
    def __init__(self, folder: Path) -> None:
        path = folder / "adapter_config.json"
        self._config = config = Settings(read_object(path), str(path))
        if config.get("peft_type", "LORA") != "LORA":
            raise config.unsupported("peft_type", MERGE_FIRST)
        for key in UNSUPPORTED:
            if config.get(key):
                raise config.unsupported(key, MERGE_FIRST)
        # PiSSA, OLoRA and the like also change the base weights, and the adapter does not record how.
        if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
            raise config.unsupported("init_lora_weights", MERGE_FIRST)
        self.keeps_tie = config.flag("ensure_weight_tying")
        self._path = folder / "adapter_model.safetensors"

    def apply(self, tensors: dict[str, Tensor], rename: Callable[[str], str | None]) -> dict[str, Tensor]:
        """`rename` gives a tensor's name in `tensors`, or None for one that the text model does not use."""
        tensors = dict(tensors)
        factors: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
        for stored_name, tensor in read_file(self._path).items():
            name = stored_name.removeprefix("base_model.model.")
            if rename(name) is None:
                continue
            require_floats(tensor)
            if match := FACTOR.fullmatch(name):
                factors.setdefault((match["module"], bool(match["embedding"])), {})[match["side"]] = tensor
            else:  # a module that was trained whole, such as a resized embedding
                tensors[rename(re.sub(r"\.(base_layer|modules_to_save)\.", ".", name)) or name] = tensor
        if not factors:
            raise ModelError(f"{self._path} holds no LoRA tensors for the text model. Save the adapter again.")
        for (module, is_embedding), pair in factors.items():
            name = f"{rename(module)}.weight"
            tensors[name] = self._merge(module, tensors.get(name), pair, is_embedding)
        return tensors

    def _merge(self, module: str, base: Tensor | None, pair: dict[str, StoredTensor], is_embedding: bool) -> Merged:
        if len(pair) < 2 or any(len(factor.shape) != 2 or 0 in factor.shape for factor in pair.values()):
            raise ModelError(f"{self._path}: {module!r} lacks a lora_A or lora_B matrix. Save the adapter again.")
        a, b = read_all(pair["A"]), read_all(pair["B"])
        left, right = (a.T, b.T) if is_embedding else (b, a)
        rank = len(right)
        if base is None or base.shape != (len(left), right.shape[1]) or left.shape[1] != rank:
            raise ModelError(f"{self._path}: {module!r} does not fit the base model. Use the base it was trained on.")
        scale = self._alpha(module) / (rank**0.5 if self._config.flag("use_rslora") else rank)
        return Merged(base, left * scale, right)

    def _alpha(self, module: str) -> float:
        patterns = self._config.section("alpha_pattern")
        for pattern in patterns.values:
            try:
                if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=1):
                    return patterns.number(pattern)
            except (regex.error, TimeoutError):
                raise self._config.invalid("alpha_pattern", "keyed by module names or simple patterns") from None
        return self._config.number("lora_alpha", 8)
