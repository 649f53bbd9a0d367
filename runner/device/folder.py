"""Writes a tokenizer folder that ExecuTorch's C++ tokenizer gets right, and runs that tokenizer to prove it."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.device.cpp_tokenizer import DeviceTokenizer
from runner.device.differences import ASSUMES_NFC, Comparison, compare
from runner.device.rewrite import Rewritten, as_tokenizer_json, rewrite
from runner.errors import InputError, ModelError
from runner.files import read_object
from runner.validation.subject import SAMPLE_QUESTION, Vocabulary

_CONFIG = "tokenizer_config.json"
_OURS = "llama_main_device_folder"  # a key of the config: only a folder that has it is ever overwritten


@dataclass(frozen=True)
class DeviceFolder:
    path: Path
    changes: list[str]
    comparison: Comparison

    def lines(self) -> list[str]:
        """For the user: what was changed, and the text on which the device still differs."""
        found = self.comparison
        lines = [f"The device's tokenizer is in {self.path.name}/: {'; '.join(self.changes)}."]
        lines += [f"On the device, {each}." for each in found.everyday]
        if found.rare:
            lines.append(f"It still differs on rare text: {'; '.join(map(str, found.rare))}.")
        return lines


def write_device_folder(tokenizer: Path, output: Path, *, assume_nfc: bool = False) -> DeviceFolder:
    """`tokenizer` is a file or a folder, and is never changed. Nothing is written unless the result loads."""
    vocabulary = Vocabulary(tokenizer)
    files, changes = _contents(vocabulary, assume_nfc)
    _refuse_to_overwrite(vocabulary, output, list(files))
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".llama-main-", dir=output if output.is_dir() else output.parent) as stage:
        for name, contents in files.items():
            text = json.dumps(contents, ensure_ascii=False, indent=None if name == "tokenizer.json" else 2)
            Path(stage, name).write_text(text, encoding="utf-8", errors="backslashreplace")
        with DeviceTokenizer(Path(stage)) as device:
            comparison = compare(vocabulary.tokenizer, device, [vocabulary.question(SAMPLE_QUESTION).text])
        output.mkdir(exist_ok=True)
        for name in files:
            Path(stage, name).replace(output / name)
    return DeviceFolder(output, changes, comparison)


def _refuse_to_overwrite(vocabulary: Vocabulary, output: Path, names: list[str]) -> None:
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file. Give a new or empty folder.")
    if output.exists() and output.samefile(vocabulary.folder):
        raise InputError(f"{output} holds the original tokenizer, which is never changed. Give another folder.")
    ours = read_object(output / _CONFIG, missing_ok=True).get(_OURS)
    if not ours and (taken := [name for name in names if (output / name).exists()]):
        raise InputError(f"{output / taken[0]} exists, and llama-main did not write it. Give a new or empty folder.")


def _contents(vocabulary: Vocabulary, assume_nfc: bool) -> tuple[dict[str, Any], list[str]]:
    tokenizer = vocabulary.tokenizer
    ids = {"bos_token": tokenizer.bos_id, "eos_token": vocabulary.answer_end_id}
    spec = as_tokenizer_json(tokenizer)
    added = {token["id"]: token["content"] for token in spec["added_tokens"]}
    names = {role: added.get(token) for role, token in ids.items()}
    try:
        result = rewrite(spec, names["bos_token"], names["eos_token"], assume_nfc=assume_nfc)
    except ModelError as error:
        raise ModelError(f"{vocabulary.file} cannot be rewritten. {error}") from None
    changes = [f"converted {vocabulary.file.name} to tokenizer.json"] * (vocabulary.file.name != "tokenizer.json")
    changes += dict.fromkeys(result.changes)
    changes.append(f"BOS is {names['bos_token'] or 'not used'} and EOS is {names['eos_token'] or 'not known'}")
    on_device = {role: name and result.renamed.get(name, name) for role, name in names.items()}
    stops = sorted({*tokenizer.stop_ids, *([] if ids["eos_token"] is None else [ids["eos_token"]])})
    generation = read_object(vocabulary.folder / "generation_config.json", missing_ok=True)
    # The config comes first: once it is in place, a run that was killed can be repeated.
    files = {
        _CONFIG: _config(vocabulary, result, on_device) | {ASSUMES_NFC: assume_nfc},
        "special_tokens_map.json": {role: name for role, name in on_device.items() if name},
        "generation_config.json": generation | {"eos_token_id": stops},
        "tokenizer.json": result.spec,
    }
    return files, changes


def _config(vocabulary: Vocabulary, result: Rewritten, on_device: dict[str, str | None]) -> dict[str, Any]:
    config = read_object(vocabulary.folder / _CONFIG, missing_ok=True) | on_device | {_OURS: True}
    config["added_tokens_decoder"] = {
        token["id"]: {key: value for key, value in token.items() if key != "id"}
        for token in result.spec["added_tokens"]
    }
    if template := vocabulary.template:
        # A template that reads a name which has changed must go on writing what it did.
        earlier = template.special_tokens
        pinned = {role: earlier[role] for role in on_device if earlier.get(role, on_device[role]) != on_device[role]}
        sources = {name: _pin(source, pinned) for name, source in template.sources.items()}
        named = [{"name": name, "template": source} for name, source in sources.items()]
        config["chat_template"] = sources["default"] if list(sources) == ["default"] else named
    return config


def _pin(source: str, values: dict[str, str]) -> str:
    # Jinja drops the newline that follows a tag, so the template's own first one is safe.
    pins = (
        f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
        for name, value in values.items()
        if name in source
    )
    return "".join(pins) + source
