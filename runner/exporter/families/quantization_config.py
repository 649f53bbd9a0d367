"""What a config says of weights that are already quantized. reading/quantized.py reads them."""

from runner.errors import ModelError
from runner.exporter.settings import Settings

_ORIGINAL = "Export the fp32, fp16 or bf16 checkpoint that they came from, or give it as an adapter's --base."
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")


def check_quantization(config: Settings) -> None:
    """Refuse, from the config alone, the quantized weights that we cannot read."""
    key = "quantization_config" if config.get("quantization_config") else "quantization"
    settings = config.section(key) if config.get(key) else None
    if settings is None or (method := settings.get("quant_method")) in ("torchao", "fp8"):
        return
    if method != "compressed-tensors":
        raise ModelError(
            f"{config.name}: {key} says that the weights are already quantized{f' by {method!r:.40}' * bool(method)}, "
            f"and only torchao, compressed-tensors and FP8 are read. {_ORIGINAL}"
        )
    if settings.get("format") not in _FORMATS:
        raise settings.unsupported("format", "Save the model compressed, with int4, int8 or FP8 weights.")
    if settings.get("transform_config"):
        raise settings.unsupported("transform_config", "Its rotations need operators that an export lacks.")
    if (sparsity := settings.section("sparsity_config")).get("format", "dense") != "dense":
        raise sparsity.unsupported("format", "Save the model with disable_sparse_compression=True.")
    for weights in weight_schemes(settings):
        if weights.get("num_bits", 8) not in (4, 8):
            raise weights.unsupported("num_bits", f"Weights of 4 and 8 bits are read. {_ORIGINAL}")


def weight_schemes(settings: Settings) -> list[Settings]:
    """compressed-tensors has one for each group of matrices."""
    groups = settings.section("config_groups")
    return [groups.section(name).section("weights") for name in groups.values]
