"""LoRA adapters in PEFT's layout, against transformers running the base with the adapter's branches beside it."""

import json

import pytest
import torch
from safetensors.torch import save_file

from runner.errors import ModelError
from tests.exporter import tiny

RANK = 4


def attach(model, scales):
    """Add a low-rank branch to each named module, unmerged, and return the tensors that PEFT would save."""
    torch.manual_seed(1)
    tensors = {}
    for name, scale in scales.items():
        module = model.get_submodule(name)
        if isinstance(module, torch.nn.Embedding):
            a, b = torch.randn(RANK, module.num_embeddings) / 8, torch.randn(module.embedding_dim, RANK) / 8
            tensors |= {f"{name}.lora_embedding_A": a, f"{name}.lora_embedding_B": b}
            module.register_forward_hook(lambda _, x, y, a=a, b=b, s=scale: y + s * a.T[x[0]] @ b.T)
        else:
            a, b = torch.randn(RANK, module.in_features) / 8, torch.randn(module.out_features, RANK) / 8
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            module.register_forward_hook(lambda _, x, y, a=a, b=b, s=scale: y + s * x[0] @ a.T @ b.T)
    return tensors


def save_adapter(base, tensors, **settings):
    folder = base.with_name("adapter")
    folder.mkdir()
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 8} | settings)
    )
    save_file({f"base_model.model.{k}": v.detach() for k, v in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({}, {Q: 2, DOWN: 2}),
        ({"use_rslora": True}, {Q: 4, DOWN: 4}),
        ({"alpha_pattern": {"down_proj": 2}}, {Q: 2, DOWN: 0.5}),
    ],
)
def test_an_adapter_is_merged_at_its_scale(llama, settings, scales):
    model = tiny.load(llama)
    adapter = save_adapter(llama, attach(model, scales), **settings)
    tiny.assert_matches(tiny.export(adapter, base=llama), tiny.logits_of(model))


@pytest.mark.parametrize("module", ["model.embed_tokens", "lm_head", "model.layers.0.self_attn.qkv_proj"])
def test_fused_matrices_and_one_side_of_a_tie(tmp_path, module):
    base = tiny.make(tmp_path / "base", "phi3", tie_word_embeddings=True)
    model = tiny.load(base)
    adapter = save_adapter(base, attach(model, {module: 2}))
    tiny.assert_matches(tiny.export(adapter, base=base), tiny.logits_of(model))


def test_modules_saved_whole_and_the_adapters_template_win(llama):
    model = tiny.load(llama)
    model.resize_token_embeddings(tiny.VOCAB + 2, mean_resizing=False)
    whole = {
        "lm_head.weight": model.lm_head.weight,
        "model.embed_tokens.base_layer.weight": model.model.embed_tokens.weight,
    }
    adapter = save_adapter(llama, attach(model, {Q: 2, "model.embed_tokens": 2}) | whole)
    (llama / "chat_template.jinja").write_text("the base's")
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "the adapter\'s"}')
    path = tiny.export(adapter, base=llama)
    tiny.assert_matches(path, tiny.logits_of(model))
    names = {file.name for file in path.parent.iterdir()}
    assert names == {"model.pte", "tokenizer.json", "tokenizer_config.json", "generation_config.json"}


@pytest.mark.parametrize(
    ("settings", "edit", "word"),
    [
        ({"use_dora": True}, dict, "use_dora"),
        ({"peft_type": "IA3"}, dict, "peft_type"),
        ({"init_lora_weights": "pissa"}, dict, "init_lora_weights"),
        ({"alpha_pattern": {"(": 1}}, dict, "alpha_pattern"),
        ({}, lambda t: {}, "no LoRA tensors"),
        ({}, lambda t: {k: v for k, v in t.items() if "lora_A" in k}, "lacks"),
        ({}, lambda t: {k.replace("layers.0", "layers.9"): v for k, v in t.items()}, "layers.9"),
        ({}, lambda t: {k.replace("q_proj", "k_proj"): v for k, v in t.items()}, "does not fit"),
        ({}, lambda t: t | {"score.weight": torch.ones(2, 64)}, "score.weight"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(llama, settings, edit, word):
    adapter = save_adapter(llama, edit(attach(tiny.load(llama), {Q: 2})), **settings)
    with pytest.raises(ModelError, match=word):
        tiny.export(adapter, base=llama)
