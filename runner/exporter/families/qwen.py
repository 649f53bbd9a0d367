"""Qwen2 and Qwen3."""

from dataclasses import replace

from runner.exporter.blocks.attention import Attention
from runner.exporter.decoder import Architecture
from runner.exporter.families.llama import Layout, uses_window
from runner.exporter.settings import Settings


def _attentions(layout: Layout) -> list[Attention]:
    first = layout.config.count("max_window_layers", 28, least=0)
    windows = layout.windows(uses_window(layout.config) and index >= first for index in range(layout.count))
    return [layout.attention(index, window) for index, window in enumerate(windows)]


def qwen2(config: Settings) -> Architecture:
    layout = Layout.read(Settings(config.values | {"attention_bias": True, "mlp_bias": False}, config.name))
    return layout.model_around(replace(each, output=replace(each.output, bias=False)) for each in _attentions(layout))


def qwen3(config: Settings) -> Architecture:
    layout = Layout.read(config)
    return layout.model_around(map(layout.with_head_norms, _attentions(layout)))
