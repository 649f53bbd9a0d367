"""Variations on the tiny checkpoint's weights."""

import json
import os

import numpy as np
from safetensors.numpy import load, save


def negated_norm(weights):
    """Other weights in a file of the same size."""
    tensors = load(weights)
    size = int.from_bytes(weights[:8], "little")
    start, end = (8 + size + at for at in json.loads(weights[8 : 8 + size])["model.norm.weight"]["data_offsets"])
    return weights[:start] + (-tensors["model.norm.weight"]).tobytes() + weights[end:]


def replace_in_place(path, data):
    """As `rsync --inplace -t` would: the same inode, size and modification time."""
    before = path.stat()
    assert len(data) == before.st_size and data != path.read_bytes()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def sharded(files):
    tensors = load(files["model.safetensors"])
    places = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(tensors)}
    shards = {shard: save({n: t for n, t in tensors.items() if places[n] == shard}) for shard in places.values()}
    rest = {name: data for name, data in files.items() if name != "model.safetensors"}
    return rest | shards | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}


def adapter(weights, base, revision=None):
    """The files of a LoRA adapter, and the weights with it merged in."""
    tensors, random = load(weights), np.random.default_rng(0)
    module = "model.layers.0.self_attn.v_proj"
    rows, columns = tensors[f"{module}.weight"].shape
    a, b = random.normal(size=(2, columns)).astype("f"), random.normal(size=(rows, 2)).astype("f")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": base, "revision": revision}
    lora = {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
    files = {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": save(lora)}
    return files, save(tensors | {f"{module}.weight": tensors[f"{module}.weight"] + b @ a})


def write_folder(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder
