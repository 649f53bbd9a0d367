"""How many bits each matrix gets."""

import math

from runner.exporter.architectures import ATTENTION, MLP
from runner.exporter.checkpoint import EMBEDDING, HEAD, Checkpoint, layer_prefix
from runner.exporter.quantize import GROUP

Q4_FROM_PARAMETERS = 1_000_000_000  # smaller models lose more at 4 bits, and are small and fast at 8
MIXED_SHARE = 0.11  # of the layers' weights may take 8 bits, which keeps a file within 1.1 times llama.cpp's Q4_0


def default_quant(checkpoint: Checkpoint) -> str:
    return "q4" if checkpoint.parameters >= Q4_FROM_PARAMETERS else "q8"


def choose_kinds(checkpoint: Checkpoint, quant: str, mixed: bool) -> dict[str, str]:
    """q4, q8 or fp32 for each module that has a matrix."""
    layers = range(len(checkpoint.model.layers))
    sizes = {
        module: math.prod(checkpoint.weight(module).shape)
        for module in (layer_prefix(index) + name for index in layers for name in ATTENTION + MLP)
    }
    kinds = dict.fromkeys([*sizes, EMBEDDING], quant)
    if quant != "q4":
        return kinds | {HEAD: quant}
    eight_bits = [HEAD, *[EMBEDDING] * checkpoint.tied]  # at 4 bits the head alone adds half as much error again
    eight_bits += [module for module in kinds if checkpoint.weight(module).shape[1] % GROUP]
    budget = MIXED_SHARE * sum(sizes.values()) * mixed
    for module in _most_sensitive(layers):
        if sizes[module] <= budget:
            budget -= sizes[module]
            eight_bits.append(module)
    return kinds | dict.fromkeys(eight_bits, "q8")


def _most_sensitive(layers: range) -> list[str]:
    """The matrices whose 8 bits bought the most fidelity for each byte on SmolLM2-135M."""
    ends = len(layers) // 8
    outermost = [index for depth in range(ends) for index in (layers[-1 - depth], depth)]
    down = [layer_prefix(index) + MLP[2] for index in outermost]
    return down + [layer_prefix(index) + name for name in (ATTENTION[2], ATTENTION[1]) for index in layers]
