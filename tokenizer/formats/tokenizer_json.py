"""Hugging Face's tokenizer.json."""

import reprlib
from array import array
from typing import Any

from tokenizer.added_tokens import AddedToken
from tokenizer.definition import Definition, Tables
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields, checked
from tokenizer.models.unigram import UNKNOWN_PENALTY
from tokenizer.models.vocabulary import pack_vocabulary

MAX_ID = 2**24 - 1
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_MODELS = ("BPE", "Unigram", "WordLevel", "WordPiece")
_UNTYPED = {"merges": "BPE", "max_input_chars_per_word": "WordPiece", "unk_token": "WordLevel", "vocab": "Unigram"}


def read(file: Fields) -> Definition:
    """`truncation`, `padding` and `dropout` are for training, and are left out: a prompt is never cut or padded."""
    file.choice("version", ["1.0"], "1.0")
    model = file.child("model")
    kind = model.kind(_MODELS, _UNTYPED)
    options = {key: value for key, value in model.values.items() if key not in ("vocab", "merges")} | {"type": kind}
    if kind == "Unigram":
        tokens, scores = _scored_tokens(model)
        ids = {token: index for index, token in enumerate(tokens)}
        tables = pack_vocabulary(tokens) | {"scores": array("d", scores)}
        options["unk_score"] = min(scores, default=0.0) - UNKNOWN_PENALTY
    else:
        ids = model.get("vocab", dict)
        tables = _pack(ids, model.at("vocab"))
    if kind == "BPE":
        from tokenizer.formats.merges import compile_bpe  # imports numpy

        compiled = compile_bpe(model, ids, tables)
        options |= compiled.settings
        tables |= compiled.tables
    stages = {stage: file.values.get(stage) for stage in _STAGES}
    added = _added_tokens(file, ids, len(model.values["vocab"]))
    return Definition(stages | {"model": options, "added_tokens": added}, tables)


def _pack(ids: dict[str, Any], place: str) -> Tables:
    values = list(ids.values())
    in_order = values == list(range(len(values)))
    if not set(map(type, values)) <= {int} or not (in_order or min(values) >= 0 and max(values) <= MAX_ID):
        for token, value in ids.items():
            if checked(value, int, entry := f"{place}[{reprlib.repr(token)}]") > MAX_ID:
                raise TokenizerError(f"{entry} is {reprlib.repr(value)}; the highest id allowed is {MAX_ID:,}.")
    return pack_vocabulary(list(ids), None if in_order else values)


def _scored_tokens(model: Fields) -> tuple[list[str], list[float]]:
    entries = model.get("vocab", list)
    for index, entry in enumerate(entries):
        match entry:
            case [str(), float() | int() as score] if abs(score) < 1e100:
                continue
        raise TokenizerError(f"{model.at('vocab')}[{index}] should be a token and a score, not {reprlib.repr(entry)}.")
    return [token for token, _ in entries], [score for _, score in entries]


def _added_tokens(file: Fields, ids: dict[str, int], next_id: int) -> list[AddedToken]:
    """Like the reference, this numbers new tokens in the order of the list, whatever ids the file gives them."""
    tokens: dict[str, AddedToken] = {}
    for entry in file.children("added_tokens", []):
        entry.get("id", int)
        if not (content := entry.get("content", str)):
            continue
        earlier = tokens.get(content)
        token_id = earlier.id if earlier else ids.get(content)
        if token_id is None:
            token_id, next_id = next_id, next_id + 1
        token = added_token(entry, token_id)
        tokens[content] = token._replace(special=True) if earlier and earlier.special else token
    return list(tokens.values())


def added_token(entry: Fields, token_id: int) -> AddedToken:
    special = entry.get("special", bool, False)
    flags = (entry.get(flag, bool, False) for flag in ("single_word", "lstrip", "rstrip"))
    return AddedToken(token_id, entry.get("content", str), special, entry.get("normalized", bool, not special), *flags)
