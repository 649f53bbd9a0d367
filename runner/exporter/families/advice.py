"""What to tell somebody whose model we cannot export: a way that works for that kind of model, or that none does."""

import reprlib
import shlex
from collections.abc import Iterable

from runner.errors import ModelError
from runner.exporter.settings import Settings

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_MAMBA_TYPES = ("mamba", "jamba", "bamba", "zamba", "falcon_h1", "nemotron_h")
_GENERATORS = ("CausalLM", "ConditionalGeneration", "LMHeadModel")
_ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "mpnet", "clip", "vit")
# The families beyond ours for which optimum-executorch has a test of text generation.
_OPTIMUM = ("codegen", "gemma", "gemma2", "glm", "gpt2", "gptj", "gpt_neox", "olmo", "phi", "starcoder2")
_NO_WAY = "There is no way to run it usefully on ExecuTorch's CPU kernels yet"


def refuse_experts_and_mamba(config: Settings) -> None:
    """Some families have checkpoints both with and without them, so the settings decide."""
    family = str(config.get("model_type"))
    kinds = config.get("layer_types")
    kinds = kinds if isinstance(kinds, list) else ["mamba"]  # what Granite 4 takes when it has none
    granite_mamba = family == "granitemoehybrid" and ("mamba" in kinds or "linear_attention" in kinds)
    if granite_mamba or any(name in family for name in _MAMBA_TYPES):
        raise ModelError(
            f"{config.name} has Mamba layers, for which ExecuTorch has no operator. {_NO_WAY}: "
            "use a model without them, such as ibm-granite/granite-4.0-350m."
        )
    counts = (key for key in _EXPERT_COUNTS if type(config.get(key)) is int and config.get(key) > 1)
    key = "enable_moe_block" if config.get("enable_moe_block") else next(counts, None)
    if key:
        raise ModelError(
            f"{config.name} is a mixture of experts ({key} = {reprlib.repr(config.get(key))}). {_NO_WAY}: "
            "use a dense model."
        )


def unknown_family(config: Settings, families: Iterable[str]) -> ModelError:
    family, classes = config.get("model_type"), config.get("architectures")
    start = f"{config.name}: model_type {reprlib.repr(family)}"
    generates = not (isinstance(classes, list) and classes) or any(str(name).endswith(_GENERATORS) for name in classes)
    if config.get("is_encoder_decoder") is True:
        return ModelError(f"{start} is an encoder-decoder, which llama-main cannot run. Use a causal language model.")
    if family in _ENCODERS or not generates:
        return ModelError(f"{start} does not generate text. Use a causal language model.")
    start += f" is not one that llama-main exports ({', '.join(families)})."
    if family not in _OPTIMUM:
        return ModelError(f"{start} We know no way yet to make a .pte of it: use a model of one of those families.")
    return ModelError(
        f"{start} optimum-executorch exports it, in an environment of its own: run the .pte from `optimum-cli export "
        f"executorch --model {shlex.quote(config.name.removesuffix('/config.json'))} --task text-generation "
        "--recipe xnnpack --qlinear 8da4w --qembedding 8w --output_dir OUT`."
    )
