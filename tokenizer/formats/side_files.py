"""What transformers takes from the files beside a tokenizer. A fine-tune's new tokens may be only there."""

from collections.abc import Iterator
from typing import Any

from tokenizer.added_tokens import AddedToken
from tokenizer.definition import Definition
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields, checked
from tokenizer.formats.tokenizer_json import added_token
from tokenizer.models.vocabulary import Vocabulary
from tokenizer.post_processors import framing
from tokenizer.source import ADDED_TOKENS, CONFIG, SPECIAL_TOKENS, Source

_FIRST_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# The families for which transformers pays no heed to a tokenizer_class of Llama's.
_NOT_LLAMAS = ("mistral", "mistral3", "ministral3", "phi3", "granite", "granitemoehybrid")
_NO_ID = -1

_Tokens = dict[str, AddedToken]  # by content


def amend(definition: Definition, source: Source) -> Definition:
    config, settings = source.settings(CONFIG), dict(definition.settings)
    if config.has("llama_main_device_folder"):  # its tokens were moved or renamed on purpose
        return definition
    known = {token.content: token for token in settings["added_tokens"]}
    if config.has("added_tokens_decoder"):
        listed = _from_decoder(config.child("added_tokens_decoder"))
    else:  # the older layout, in which the tokenizer's own file has the last word
        config = Fields(config.values | source.settings(SPECIAL_TOKENS).values, config.place)
        listed = [token for token in _from_list(source.settings(ADDED_TOKENS), config) if token.content not in known]
    is_json, is_sentencepiece = source.path.suffix == ".json", settings.get("parse_special_tokens") is False
    if not (is_json or listed or config.has("tokenizer_class")):
        return definition

    tokens = _merged(known, sorted(listed), list(_named(config)), Vocabulary(definition.tables), renames=not is_json)
    settings["added_tokens"] = [
        token._replace(normalized=False) if is_sentencepiece and not token.verbatim else token
        for token in tokens.values()
    ]
    if source.path.name != "tokenizer.json":
        settings |= _frame(config, settings, tokens)
    if is_sentencepiece:
        settings |= _spaces(config, settings, source.model_type)
    settings["parse_special_tokens"] = not config.get("split_special_tokens", bool, False)
    return Definition(settings, definition.tables)


def _merged(
    known: _Tokens, listed: list[AddedToken], named: list[AddedToken], vocabulary: Vocabulary, renames: bool
) -> _Tokens:
    """New tokens are numbered in order, whatever ids the files give. With `renames`, one may take a spare's place."""
    tokens, markers = dict(known), {token.content for token in named}
    next_id = max([vocabulary.size, *(token.id + 1 for token in known.values())])
    for token in (*listed, *named):
        earlier = tokens.get(token.content)
        if not token.content or (earlier and token.id == _NO_ID):
            continue
        token_id = earlier.id if earlier else vocabulary.ids.get(token.content)
        if renames and 0 <= token.id < next_id and token.id != token_id and token.content not in vocabulary.ids:
            token_id, tokens = token.id, {name: each for name, each in tokens.items() if each.id != token.id}
        elif token_id is None:
            token_id, next_id = next_id, next_id + 1
        special = token.special or (earlier.special if earlier else token.content in markers)
        tokens[token.content] = token._replace(id=token_id, special=special)
    return tokens


def _from_decoder(entries: Fields) -> list[AddedToken]:
    if not all(key.isdecimal() and len(key) < 10 for key in entries.values):
        raise TokenizerError(f"{entries.place} should have token ids for its keys.")
    return [added_token(entries.child(key), int(key)) for key in entries.values]


def _from_list(file: Fields, config: Fields) -> Iterator[AddedToken]:
    markers = {token.content for token in _named(config)}
    for name in file.values:
        yield AddedToken(
            file.get(name, int), checked(name, str, file.at("a token")), name in markers, name not in markers
        )


def _named(config: Fields) -> Iterator[AddedToken]:
    """The tokens that have a role, such as pad_token."""
    extra = config.values.get("extra_special_tokens") or config.values.get("additional_special_tokens")
    roles = dict.fromkeys([*_FIRST_ROLES, *(key for key in config.values if key.endswith("_token"))])
    extra = extra.values() if isinstance(extra, dict) else extra if isinstance(extra, list) else ()
    for value in (*map(config.values.get, roles), *extra):
        entry = {"content": value} if isinstance(value, str) else value
        if isinstance(entry, dict) and entry.get("content"):
            yield added_token(Fields(entry | {"special": True}, config.at("a special token")), _NO_ID)


def _frame(config: Fields, settings: dict[str, Any], tokens: _Tokens) -> dict[str, Any]:
    """Only a tokenizer.json says for itself what goes around a text."""

    def marker(role: str) -> int | None:
        name = config.values.get(f"{role}_token")
        name = name.get("content") if isinstance(name, dict) else name
        return tokens[name].id if isinstance(name, str) and name in tokens else settings.get(f"{role}_id")

    bos = marker("bos") if config.get("add_bos_token", bool, bool(settings["post_processor"])) else None
    eos = marker("eos") if config.get("add_eos_token", bool, False) else None
    return {"post_processor": framing(bos, eos), "bos_id": marker("bos")}


def _spaces(config: Fields, settings: dict[str, Any], model_type: str) -> dict[str, Any]:
    """SentencePiece starts every stretch between added tokens with a space. transformers has two more ways."""
    is_llamas = config.get("tokenizer_class", str, "").startswith("Llama") and model_type not in _NOT_LLAMAS
    legacy, normalizer = config.get("legacy", bool, not is_llamas), settings["normalizer"]
    prefixed = config.get("add_prefix_space", bool, True) if is_llamas else normalizer["add_dummy_prefix"]
    if prefixed == normalizer["add_dummy_prefix"] and not (prefixed and (is_llamas or not legacy)):
        return {}
    scheme = "never" if not prefixed else "always" if legacy else "first"
    return {
        "normalizer": normalizer | {"add_dummy_prefix": False},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "decoder": settings["decoder"] | {"add_dummy_prefix": prefixed},
    }
