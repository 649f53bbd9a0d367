"""How many bits each matrix gets."""

import math

from runner.exporter.architectures import ATTENTION, MLP, Architecture
from runner.exporter.checkpoint import EMBEDDING, HEAD, count_parameters, layer_prefix, weight_shapes
from runner.exporter.quantize import GROUP
from runner.exporter.recipe import Recipe

Q4_FROM_PARAMETERS = 1_000_000_000  # smaller models lose more at 4 bits, and are small and fast at 8
MIXED_SHARE = 0.11  # of the layers' weights may take 8 bits, which keeps a file within 1.1 times llama.cpp's Q4_0


def choose_quant(model: Architecture, vocab_size: int, tied: bool, recipe: Recipe) -> str:
    is_large = count_parameters(model, vocab_size, tied) >= Q4_FROM_PARAMETERS
    return recipe.quant or ("q4" if recipe.calibrate or is_large else "q8")


def choose_kinds(model: Architecture, vocab_size: int, tied: bool, quant: str, mixed: bool) -> dict[str, str]:
    """q4, q8 or fp32 for each module that has a matrix."""
    layers, shapes = range(len(model.layers)), weight_shapes(model, vocab_size)
    sizes = {module: math.prod(shape) for module, shape in shapes.items() if module not in (EMBEDDING, HEAD)}
    kinds = dict.fromkeys([*sizes, EMBEDDING], quant)
    if quant != "q4":
        return kinds | {HEAD: quant}
    eight_bits = [HEAD, *[EMBEDDING] * tied]  # at 4 bits the head alone adds half as much error again
    eight_bits += [module for module in kinds if shapes[module][1] % GROUP]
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
