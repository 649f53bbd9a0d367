"""The families that we export, by model_type, and the way from a config.json to one of them."""

from collections.abc import Callable
from typing import Any

from runner.errors import ModelError
from runner.exporter.advice import refuse_experts_and_mamba, unknown_family
from runner.exporter.decoder import Architecture
from runner.exporter.families import gemma, llama, qwen
from runner.exporter.settings import Settings

# What transformers assumes for a key that config.json leaves out. A multimodal Gemma's leaves out most.
DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768}
GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
MISTRAL_DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
PHI3_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}

FAMILIES: dict[str, tuple[Callable[[Settings], Architecture], dict[str, Any]]] = {
    "llama": (llama.llama, {"max_position_embeddings": 2048}),
    "smollm3": (llama.smollm3, {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True}),
    "qwen2": (qwen.qwen2, {"sliding_window": 4096}),
    "qwen3": (qwen.qwen3, {"sliding_window": 4096, "head_dim": 128}),
    "gemma3_text": (gemma.gemma3, GEMMA3_DEFAULTS),
    "mistral": (llama.mistral, MISTRAL_DEFAULTS),
    "phi3": (llama.phi3, PHI3_DEFAULTS),
}
# Checkpoints that also see or hear, and what their text model is where its config does not say.
MULTIMODAL: dict[str, dict[str, Any]] = {
    "gemma3": {"model_type": "gemma3_text"},
}


def text_settings(values: dict[str, Any], name: str) -> Settings:
    """The language model's settings, with its family's defaults filled in."""
    if not isinstance(values, dict):
        raise ModelError(f"{name}: the config is not a JSON object. Download or save it again.")
    inner = values.get("text_config")
    if implied := MULTIMODAL.get(str(values.get("model_type"))):
        outer = {key: value for key, value in values.items() if key != "model_type" and value is not None}
        values = implied | Settings(values, name).section("text_config").values | outer
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        refuse_experts_and_mamba(Settings((inner if isinstance(inner, dict) else {}) | values, name))
        raise unknown_family(Settings(values, name), (each.removesuffix("_text") for each in FAMILIES))
    return Settings(DEFAULTS | FAMILIES[family][1] | values, name)


def describe(config: Settings) -> Architecture:
    refuse_experts_and_mamba(config)
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise ModelError(
                f"{config.name}: {key} says that the weights are already quantized. "
                "Export the fp32, fp16 or bf16 checkpoint that they came from."
            )
    is_gemma4 = config.get("model_type") == "gemma4_text"
    for key in ("attn_logit_softcapping", *["per_layer_config"] * (not is_gemma4)):
        if config.get(key):
            raise config.unsupported(key)
    if config.get("use_bidirectional_attention", False) not in (False, "vision"):  # the latter only within an image
        raise config.unsupported("use_bidirectional_attention")
    if config.get("is_causal") is False:
        raise config.unsupported("is_causal")
    classes = config.get("architectures", [])
    if not isinstance(classes, list) or any(str(name).endswith(("Classification", "Answering")) for name in classes):
        raise config.unsupported("architectures", "Use a checkpoint that generates text.")
    return FAMILIES[config.get("model_type")][0](config)
