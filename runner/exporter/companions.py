"""The files that go beside a .pte: the tokenizer, the chat templates and the stop ids."""

import json
import shutil
from pathlib import Path

from runner.cache import tokenizers_dir
from runner.exporter.settings import Settings
from runner.files import read_object
from tokenizer import Tokenizer
from tokenizer.files import FILE_NAMES

TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
GENERATION = "generation_config.json"
# After its calls, Gemma 4 hands over by opening the first result.
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<turn|>", "<|tool_response>")


def copy_companions(folders: list[Path], config: Settings, out_dir: Path) -> tuple[Tokenizer | None, list[int]]:
    """Returns the tokenizer and the stop ids. An adapter comes first in `folders`, and its files win."""
    tokenizer_file = next(iter(_first_found(folders, FILE_NAMES)), None)
    files = [tokenizer_file] if tokenizer_file else []
    for name in (*TOKENIZER_SETTINGS, GENERATION):
        files += _first_found(folders, (name,))
    for file in files + _templates(folders):
        target = out_dir / file.relative_to(next(folder for folder in folders if folder in file.parents[:2]))
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)
    tokenizer = Tokenizer.from_file(tokenizer_file, tokenizers_dir()) if tokenizer_file else None

    generation = Settings({}, GENERATION)
    for path in _first_found(folders, (GENERATION,)):
        generation = Settings(read_object(path), str(path))
    declared = generation.token_ids("eos_token_id") + config.token_ids("eos_token_id")
    implied = [*sorted(tokenizer.stop_ids), *_turn_ends(tokenizer, out_dir)] if tokenizer else []
    stop_ids = list(dict.fromkeys(declared + implied))
    text = json.dumps(generation.values | {"eos_token_id": stop_ids}, indent=2)
    (out_dir / GENERATION).write_text(text + "\n", encoding="utf-8")
    return tokenizer, stop_ids


def _turn_ends(tokenizer: Tokenizer, folder: Path) -> list[int]:
    """Many fine-tunes' configs omit the token that their template ends a turn with. A device would run past it."""
    templates = [file.read_bytes() for file in _first_found([folder], TEMPLATES)]
    templates += [json.dumps(_inline_template(folder)).encode()]
    return [
        tokenizer.special_tokens[name]
        for name in TURN_ENDS
        if name in tokenizer.special_tokens and any(name.encode() in template for template in templates)
    ]


def _inline_template(folder: Path) -> object:
    return read_object(folder / "tokenizer_config.json", missing_ok=True).get("chat_template")


def _first_found(folders: list[Path], patterns: tuple[str, ...]) -> list[Path]:
    """The matching files of the first folder that has any."""
    matches = ([file for pattern in patterns for file in sorted(folder.glob(pattern))] for folder in folders)
    return next(filter(None, matches), [])


def _templates(folders: list[Path]) -> list[Path]:
    """A base's template file would override the template inside an adapter's tokenizer_config.json."""
    return _first_found(folders[:1] if _inline_template(folders[0]) else folders, TEMPLATES)
