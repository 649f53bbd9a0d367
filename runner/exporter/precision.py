"""How many bits each matrix gets."""

from runner.exporter.decoder import EMBEDDING, HEAD, Architecture
from runner.exporter.parameters import Linear, parameters_of
from runner.exporter.quantize import GROUP
from runner.exporter.recipe import Recipe

Q4_FROM_PARAMETERS = 1_000_000_000  # smaller models lose more at 4 bits, and are small and fast at 8
MIXED_SHARE = 0.11  # of the layers' weights may take 8 bits, which keeps a file within 1.1 times llama.cpp's Q4_0


def choose_quant(model: Architecture, recipe: Recipe, own: str | None = None) -> str:
    """`own` is the kind that the checkpoint's weights already have."""
    by_size = "q4" if model.count_parameters() >= Q4_FROM_PARAMETERS else "q8"
    return recipe.quant or ("q4" if recipe.calibrate else own or by_size)


def tower_quant(quant: str) -> str:
    """A tower reads a thousand patches a call, so 4 bits would not make it faster."""
    return "fp32" if quant == "fp32" else "q8"


def choose_kinds(model: Architecture, quant: str, mixed: bool) -> dict[str, str]:
    """q4, q8 or fp32 for each matrix and table, by name."""
    kinds = {matrix.name: quant for matrix in model.matrices}
    if quant != "q4":
        return kinds
    layers = [[each for each in parameters_of(layer) if isinstance(each, Linear)] for layer in model.layers]
    eight_bits = [HEAD, *[EMBEDDING] * model.tied]  # at 4 bits the head alone adds half as much error again
    eight_bits += [matrix.name for matrix in model.matrices if matrix.columns % GROUP]
    eight_bits += [matrix.name for matrix in _in_role("control", layers)]
    budget = MIXED_SHARE * sum(matrix.rows * matrix.columns for layer in layers for matrix in layer) * mixed
    for matrix in _most_sensitive(layers):
        if matrix.rows * matrix.columns <= budget:
            budget -= matrix.rows * matrix.columns
            eight_bits.append(matrix.name)
    return kinds | dict.fromkeys(eight_bits, "q8")


def _most_sensitive(layers: list[list[Linear]]) -> list[Linear]:
    """The matrices whose 8 bits bought the most fidelity for each byte on SmolLM2-135M."""
    outermost = [layer for depth in range(len(layers) // 8) for layer in (layers[-1 - depth], layers[depth])]
    return _in_role("down", outermost) + _in_role("value", layers) + _in_role("key", layers)


def _in_role(role: str, layers: list[list[Linear]]) -> list[Linear]:
    return [matrix for layer in layers for matrix in layer if matrix.role == role]
