"""How a .pte of any exporter is quantized."""

from collections import Counter

from runner.inspection.model import InspectedModel

_WEIGHT_TYPES = {
    "qbint4": "4-bit in groups",
    "qcint4": "4-bit per channel",
    "qcint8": "8-bit per channel",
    "qint8": "8-bit per tensor",
}
_QUANTIZED_OPERATORS = {
    "quantized_decomposed::embedding_byte": "8-bit embeddings",
    "quantized_decomposed::embedding_4bit": "4-bit embeddings",
    "quantized_decomposed::embedding_2bit": "2-bit embeddings",
    "quantized_decomposed::quantize_per_token": "8-bit KV cache",
    "llama::custom_quantized_sdpa": "8-bit KV cache",
    "llama::quantized_moe_ffn": "quantized experts",
    "torchao::": "torchao low-bit kernels",
}


def quantization(subject: InspectedModel) -> list[str]:
    """Only XNNPACK's delegates and the operator list show it: other backends keep theirs in opaque blobs."""
    methods = subject.running_methods
    counts = sum((method.delegate_weights() for method in methods), Counter())
    total = counts.total()
    found = [
        f"{_WEIGHT_TYPES.get(kind, kind)} ({count / total:.0%} of delegated weights)"
        for kind, count in counts.most_common()
        if count > total / 200
    ]
    operators = {operator for method in methods for operator in method.operators}
    seen = (what for start, what in _QUANTIZED_OPERATORS.items() if any(name.startswith(start) for name in operators))
    return found + list(dict.fromkeys(seen))


def is_float32(subject: InspectedModel) -> bool:
    methods = subject.running_methods
    narrow = any(spec and spec.dtype != "float32" for method in methods for spec in method.outputs)
    return not narrow and all(each.startswith("fp32") for each in quantization(subject))
