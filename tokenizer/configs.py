"""Which tokens begin and end a text. A tokenizer.json does not say; the files beside it do."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tokenizer.errors import naming
from tokenizer.fields import Fields, checked, parse_json
from tokenizer.files import read_whole

_GENERATION, _MODEL = "generation_config.json", "config.json"
_FILES = ("tokenizer_config.json", "special_tokens_map.json", _GENERATION, _MODEL)
# An export has no config.json, so one beside its manifest is another model's. Where the model's type matters, the
# export has it in generation_config.json.
EXPORT_MANIFEST, EXPORTED_TYPE = ".llama-main.json", "llama_main_model_type"
_USUAL_BOS = ("<|begin_of_text|>", "<bos>", "<s>", "<｜begin▁of▁sentence｜>", "<|startoftext|>", "<BOS_TOKEN>")
_USUAL_ENDS = (
    *("<|end_of_text|>", "<eos>", "</s>", "<｜end▁of▁sentence｜>", "<|endoftext|>", "<EOS_TOKEN>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<end_of_turn>", "<turn|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<|END_OF_TURN_TOKEN|>", "<|end_of_turn|>", "<|EOT|>", "[|endofturn|]"),
)

_Lookup = Callable[[str], int | None]


class SpecialIds(NamedTuple):
    bos_id: int | None
    eos_id: int | None
    stop_ids: frozenset[int]


def find_special_ids(
    folder: Path, lookup: _Lookup, special: Mapping[str, int], bos: int | None, eos: int | None
) -> SpecialIds:
    """`bos` and `eos` are what the tokenizer's own file implies, if anything."""
    begins: list[int] = []
    ends: list[int] = []
    for config in _configs(folder, _FILES):
        begins += _named_ids(config, "bos", lookup)
        ends += _named_ids(config, "eos", lookup)
    if not ends:
        # In the format of gpt-oss, <|end|> closes one message of a turn that goes on.
        names = [name for name in _USUAL_ENDS if name != "<|end|>" or "<|return|>" not in special]
        ends = [eos] * (eos is not None) + [special[name] for name in names if name in special]  # type: ignore[assignment]
    if bos is None:
        bos = next(iter(begins + [special[name] for name in _USUAL_BOS if name in special]), None)
    return SpecialIds(bos, ends[0] if ends else None, frozenset(ends))


def find_model_type(folder: Path) -> str:
    types = (
        each.get(key, str, "")
        for each in _configs(folder, (_GENERATION, _MODEL))
        for key in (EXPORTED_TYPE, "model_type")
    )
    return next(filter(None, types), "")


def read_config(data: bytes, name: str) -> Fields:
    with naming(name):
        return Fields(Fields(parse_json(data)).values, f"{name}:")


def _configs(folder: Path, names: tuple[str, ...]) -> Iterator[Fields]:
    for path in filter(Path.is_file, (folder / name for name in names)):
        if path.name != _MODEL or not (folder / EXPORT_MANIFEST).exists():
            with naming(path):
                data = read_whole(path)
            yield read_config(data, str(path))


def _named_ids(config: Fields, role: str, lookup: _Lookup) -> Iterator[int]:
    key = f"{role}_token"
    if config.has(key):
        name = config.child(key).get("content", str) if isinstance(config.values[key], dict) else config.get(key, str)
        if (token_id := lookup(name)) is not None:
            yield token_id
    value = config.values.get(f"{key}_id")
    for item in value if isinstance(value, list) else [value]:
        if item not in (None, -1):
            yield checked(item, int, config.at(f"{key}_id"))
    if config.has("text_config"):
        yield from _named_ids(config.child("text_config"), role, lookup)
