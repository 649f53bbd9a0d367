"""Gemma 3."""

from dataclasses import replace

from runner.exporter.blocks.attention import Attention
from runner.exporter.decoder import Architecture, Layer
from runner.exporter.families.llama import Layout, prefix
from runner.exporter.rope import read_rope
from runner.exporter.settings import Settings


def _ropes(config: Settings) -> tuple[Settings, Settings]:
    """The settings for layers that see everything, and for those with a window."""
    by_kind = config.section("rope_parameters")
    if by_kind.values.keys() - {"full_attention", "sliding_attention"}:
        raise config.unsupported("rope_parameters")
    full = by_kind.section("full_attention").values | config.section("rope_scaling").values
    return Settings(full, f"{config.name}: rope scaling"), by_kind.section("sliding_attention")


def _layer(layout: Layout, index: int, attention: Attention) -> Layer:
    """What each block returns is normalized again before it joins the stream."""
    feed_forward = layout.feed_forward(index, norm="pre_feedforward_layernorm")
    return (
        replace(attention, output_norm=layout.norm(prefix(index) + "post_attention_layernorm")),
        replace(feed_forward, output_norm=layout.norm(prefix(index) + "post_feedforward_layernorm")),
    )


def _model(layout: Layout, layers: list[Layer]) -> Architecture:
    config = layout.config
    cap = config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else None
    return replace(layout.model(layers), embedding_scale=layout.width**0.5, logit_cap=cap)


def gemma3(config: Settings) -> Architecture:
    full, sliding = _ropes(config)
    layout = replace(Layout.read(config, "hidden_activation", full), norm_offset=1.0)
    local = replace(layout, rope=read_rope(config, sliding, layout.head_dim, "rope_local_base_freq"))
    pattern, scale = config.count("sliding_window_pattern", 6), config.number("query_pre_attn_scalar") ** -0.5
    windows = layout.windows((index + 1) % pattern != 0 for index in range(layout.count))
    attentions = ((local if window else layout).attention(i, window, scale) for i, window in enumerate(windows))
    return _model(layout, [_layer(layout, i, layout.with_head_norms(each)) for i, each in enumerate(attentions)])
