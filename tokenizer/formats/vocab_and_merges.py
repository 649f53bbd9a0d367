"""vocab.json and merges.txt, which the tokenizers of Qwen and GPT-2 were saved as before tokenizer.json."""

from typing import Any

from tokenizer.errors import TokenizerError
from tokenizer.fields import parse_json
from tokenizer.files import MERGES
from tokenizer.source import CONFIG, Source

_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = {
    "Qwen2Tokenizer": _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "Qwen3_5Tokenizer": (
        _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
    ),
    "GPT2Tokenizer": None,  # ByteLevel has its pattern
}


def combine_files(source: Source) -> dict[str, Any]:
    """The two files hold only the model. The stages follow from the class that tokenizer_config.json names."""
    config = source.settings(CONFIG)
    name = config.get("tokenizer_class", str, "").removesuffix("Fast")
    name = "Qwen3_5Tokenizer" if source.model_type.startswith("qwen3_5") else name
    if name not in _PATTERNS or MERGES not in source.beside:
        raise TokenizerError(
            f"this needs {MERGES} beside it, and a {CONFIG} whose tokenizer_class is one of {', '.join(_PATTERNS)}. "
            "Save the tokenizer again with transformers, which writes a tokenizer.json."
        )
    pattern, lines = _PATTERNS[name], source.beside[MERGES].decode("utf-8-sig", "replace").splitlines()
    prefixed = config.get("add_prefix_space", bool, False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefixed, "trim_offsets": False, "use_regex": not pattern}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    merges = [line for line in lines if line and not line.startswith("#version")]
    return {
        "version": "1.0",
        "normalizer": pattern and {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]} if pattern else byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": parse_json(source.data), "merges": merges},
    }
