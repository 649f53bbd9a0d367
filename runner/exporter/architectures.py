"""From config.json to a description of the model. Each family is a few lines over the Llama layout."""

import reprlib
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from runner.errors import ModelError
from runner.exporter.rope import Rope, read_rope
from runner.exporter.settings import Settings

MAX_LAYERS = 1024
MAX_HEAD_DIM = 4096
ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Layer:
    rope: Rope | None
    window: int | None = None  # how many positions a token sees, itself included


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    activation: str
    tied: bool
    rope: Rope  # of the layers that see the whole context, which it limits
    biased: tuple[str, ...] = ()
    fused: bool = False  # the checkpoint stores qkv_proj and gate_up_proj
    qk_norm: bool = False
    output_norms: bool = False  # attention and MLP are normalized again before they join the residual
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # None is 1 / sqrt(head_dim)
    logit_cap: float | None = None

    @property
    def mlp_norm(self) -> str:
        return "pre_feedforward_layernorm" if self.output_norms else "post_attention_layernorm"


def _base(
    config: Settings, activation_key: str = "hidden_act", rope_parameters: Settings | None = None
) -> Architecture:
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", width // heads, most=MAX_HEAD_DIM)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2:
        raise config.invalid("head_dim", "even")
    rope_key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    parameters = rope_parameters or config.section(rope_key)
    if parameters.get("full_attention") or parameters.get("sliding_attention"):
        raise config.unsupported(rope_key)
    rope = read_rope(config, parameters, head_dim)
    return Architecture(
        layers=(Layer(rope),) * config.count("num_hidden_layers", most=MAX_LAYERS),
        width=width,
        mlp_width=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=config.number("rms_norm_eps"),
        activation=ACTIVATIONS[config.choice(activation_key, tuple(ACTIVATIONS), "silu")],
        tied=config.flag("tie_word_embeddings"),
        rope=rope,
        biased=ATTENTION * config.flag("attention_bias") + MLP * config.flag("mlp_bias"),
    )


def _windowed(model: Architecture, config: Settings, sliding: Iterable[bool]) -> Architecture:
    """Give a window to the layers that layer_types names; an older config has none, and `sliding` decides."""
    if config.get("layer_types") is not None:
        kinds = config.each("layer_types", len(model.layers), ("full_attention", "sliding_attention"))
        sliding = (kind == "sliding_attention" for kind in kinds)
    layers = (
        replace(layer, window=config.count("sliding_window")) if slides else layer
        for layer, slides in zip(model.layers, sliding, strict=True)
    )
    return replace(model, layers=tuple(layers))


def _uses_window(config: Settings) -> bool:
    return config.flag("use_sliding_window") and config.get("sliding_window") is not None


def _mistral(config: Settings) -> Architecture:
    model = _base(config)
    return _windowed(model, config, [config.get("sliding_window") is not None] * len(model.layers))


def _phi3(config: Settings) -> Architecture:
    return replace(_mistral(config), fused=True)


def _qwen(config: Settings) -> Architecture:
    model, first = _base(config), config.count("max_window_layers", 28, least=0)
    return _windowed(model, config, (_uses_window(config) and i >= first for i in range(len(model.layers))))


def _qwen2(config: Settings) -> Architecture:
    return replace(_qwen(config), biased=ATTENTION[:3])


def _qwen3(config: Settings) -> Architecture:
    return replace(_qwen(config), qk_norm=True)


def _smollm3(config: Settings) -> Architecture:
    model = _base(config)
    if config.get("no_rope_layers") is None:
        interval = config.count("no_rope_layer_interval", 4)
        rotates = [(i + 1) % interval != 0 for i in range(len(model.layers))]
    else:
        rotates = config.each("no_rope_layers", len(model.layers), (0, 1))  # despite the name, 1 means RoPE
    model = replace(model, layers=tuple(Layer(model.rope if rope else None) for rope in rotates))
    return _windowed(model, config, (_uses_window(config) and not rope for rope in rotates))


def _gemma3(config: Settings) -> Architecture:
    by_kind = config.section("rope_parameters")
    if by_kind.values.keys() - {"full_attention", "sliding_attention"}:
        raise config.unsupported("rope_parameters")
    full = by_kind.section("full_attention")
    scaling = Settings(full.values | config.section("rope_scaling").values, f"{config.name}: rope scaling")
    model, pattern = _base(config, "hidden_activation", scaling), config.count("sliding_window_pattern", 6)
    model = _windowed(model, config, ((i + 1) % pattern != 0 for i in range(len(model.layers))))
    local = read_rope(config, by_kind.section("sliding_attention"), model.head_dim, "rope_local_base_freq")
    return replace(
        model,
        layers=tuple(replace(layer, rope=local) if layer.window else layer for layer in model.layers),
        qk_norm=True,
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=model.width**0.5,
        attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
        logit_cap=config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else None,
    )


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
FAMILIES: dict[str, tuple[Callable[[Settings], Architecture], dict[str, Any]]] = {
    "llama": (_base, {"max_position_embeddings": 2048}),
    "smollm3": (_smollm3, {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True}),
    "qwen2": (_qwen2, {"sliding_window": 4096}),
    "qwen3": (_qwen3, {"sliding_window": 4096, "head_dim": 128}),
    "gemma3_text": (_gemma3, GEMMA3_DEFAULTS),
    "mistral": (_mistral, {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}),
    "phi3": (_phi3, {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}),
}


def text_settings(values: dict[str, Any], name: str) -> Settings:
    """The language model's settings, with its family's defaults filled in."""
    if not isinstance(values, dict):
        raise ModelError(f"{name}: the config is not a JSON object. Download or save it again.")
    config = Settings(values, name)
    if config.get("model_type") == "gemma3":
        outer = {key: value for key, value in values.items() if key != "text_config" and value is not None}
        values = config.section("text_config").values | outer | {"model_type": "gemma3_text"}
    family = values.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ModelError(
            f"{name}: model_type {reprlib.repr(family)} is not one that llama-main exports ({', '.join(FAMILIES)}). "
            f"Run the .pte from `optimum-cli export executorch --model {shlex.quote(name.removesuffix('/config.json'))}"
            " --task text-generation --recipe xnnpack --output_dir OUT` instead."
        )
    return Settings(DEFAULTS | FAMILIES[family][1] | values, name)


def describe(config: Settings) -> Architecture:
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise ModelError(
                f"{config.name}: {key} says that the weights are already quantized. "
                "Export the fp32, fp16 or bf16 checkpoint that they came from."
            )
    for key in ("attn_logit_softcapping", "use_bidirectional_attention", "per_layer_config"):
        if config.get(key):
            raise config.unsupported(key)
    if config.get("is_causal") is False:
        raise config.unsupported("is_causal")
    classes = config.get("architectures", [])
    if not isinstance(classes, list) or any(str(name).endswith(("Classification", "Answering")) for name in classes):
        raise config.unsupported("architectures", "Use a checkpoint that generates text.")
    return FAMILIES[config.get("model_type")][0](config)
