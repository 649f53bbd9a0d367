"""Damaged adapters: each is merged into finite weights, or refused in one line that names it."""

import json
import math
import shutil

import numpy as np
import pytest

from runner.exporter.reading.checkpoint import open_checkpoint
from runner.exporter.reading.tensors import read_all
from tests.fuzz.support import accepts, changed
from tests.support import PTE

LAYER = "base_model.model.model.layers.0.self_attn.q_proj"
TABLE, HEAD = "base_model.model.model.embed_tokens", "base_model.model.lm_head"
CONFIG = {
    "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "alpha_pattern": {"q_proj": 2},
    "use_rslora": False, "use_dora": False, "init_lora_weights": True, "modules_to_save": ["lm_head"],
    "trainable_token_indices": {"embed_tokens": [3, 4]}, "ensure_weight_tying": False,
}  # fmt: skip
SHAPES = {
    f"{LAYER}.lora_A.weight": [2, 64],
    f"{LAYER}.lora_B.weight": [64, 2],
    f"{LAYER}.lora_B.bias": [64],
    f"{LAYER}.lora_magnitude_vector": [64],
    f"{TABLE}.token_adapter.trainable_tokens_delta": [2, 64],
    f"{HEAD}.weight": [512, 64],
}
PARTS = ["weight", "bias", "base_layer.weight", "lora_A.weight", "lora_embedding_A", "lora_embedding_B", "lora_C"]
ODD_SHAPES = [[], [0], [1], [64], [0, 64], [2, 64], [64, 2], [2, 512], [600, 64], [3, 3], [2, 64, 1], [10**12, 0]]


def save_adapter(folder, config, shapes):
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [size, size := size + 4 * math.prod(shape)]}
    text, weights = json.dumps(header).encode(), np.random.default_rng(0).random(size // 4, np.float32)
    (folder / "adapter_model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + weights.tobytes())
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_adapters(tmp_path, rng):
    def merge(config, shapes):
        save_adapter(adapter, config, shapes)
        assert all(np.isfinite(read_all(each)).all() for each in open_checkpoint(base, adapter).tensors.values())

    base, outcomes = shutil.copytree(PTE / "hf-llama", tmp_path / "base"), set()
    (adapter := tmp_path / "adapter").mkdir()
    merge(CONFIG, SHAPES)
    for _ in range(200):
        config, shapes = CONFIG | {"init_lora_weights": rng.choice([True, "pissa", "olora"])}, dict(SHAPES)
        if rng.random() < 0.4:
            config = changed(config, rng)
        else:
            for _ in range(rng.randint(1, 2)):
                other = f"{rng.choice([LAYER, TABLE, HEAD])}.{rng.choice(PARTS)}"
                shapes[rng.choice([*SHAPES, other, other, other])] = rng.choice(ODD_SHAPES)
            shapes.pop(rng.choice([*SHAPES, *[None] * 20]), None)
        outcomes.add(accepts(tmp_path, merge, config, shapes))
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("config", "shapes"),
    [(CONFIG | {"alpha_pattern": {"q_proj": 1e29}}, SHAPES), (CONFIG, SHAPES | {f"{HEAD}.weight": [10**12, 0]})],
    ids=["a scale that overflows", "an empty table of a trillion rows"],
)
def test_what_longer_runs_found_is_refused(tmp_path, config, shapes):
    save_adapter(tmp_path, config, shapes)
    assert not accepts(tmp_path, open_checkpoint, PTE / "hf-llama", tmp_path)
