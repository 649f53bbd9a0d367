"""Any BPE tokenizer as a tokenizer.json: the only format in which the device can be told its added tokens."""

import json
from typing import Any

from runner.cache import tokenizers_dir
from runner.device.rewrite.rules import Stage, replace, sequence
from runner.errors import ModelError
from tokenizer import Tokenizer, compiled, formats
from tokenizer.added_tokens import AddedToken
from tokenizer.files import VOCABULARY
from tokenizer.formats import vocab_and_merges
from tokenizer.models.merging import NO_MERGE
from tokenizer.source import Source

_FLAGS = ("special", "normalized", "single_word", "lstrip", "rstrip")


def as_tokenizer_json(tokenizer: Tokenizer) -> Stage:
    source = Source.read(tokenizer.path)
    settings, tables = compiled.load(compiled.path_for(source, tokenizers_dir())) or formats.read(source)
    # From our own reading of the file, so that ids and flags left implicit there are spelt out.
    added = [AddedToken(*row) for row in settings["added_tokens"]]
    listed = [{"id": t.id, "content": t.content} | {flag: getattr(t, flag) for flag in _FLAGS} for t in added]
    kind = settings["model"]["type"]
    if kind == "BPE":
        spec = vocab_and_merges.combine_files(source) if source.path.name == VOCABULARY else json.loads(source.data)
        own = {"added_tokens": listed, "post_processor": settings["post_processor"]}
        return spec | own | {"truncation": None, "padding": None}
    if kind != "RankedBPE":
        raise ModelError(
            f"{tokenizer.path} is a {kind} tokenizer, and no rewriting makes it BPE, which is all that ExecuTorch's "
            "C++ tokenizer reads from a tokenizer.json. Use the model's SentencePiece file if it has one."
        )
    stages: Stage = {key: settings.get(key) for key in ("normalizer", "pre_tokenizer", "post_processor", "decoder")}
    model = _with_merges(tokenizer, tables["ranks"])
    if stages["normalizer"]:
        stages |= _sentencepiece_stages(tokenizer, settings["normalizer"])
        model |= {"unk_token": tokenizer.id_to_token(settings["model"]["unk_id"]), "fuse_unk": True}
        model["byte_fallback"] = bool(settings["model"]["byte_ids"])
    else:
        byte_level = settings["decoder"] | {"trim_offsets": False}
        stages["pre_tokenizer"]["pretokenizers"][-1] = stages["decoder"] = byte_level
        model["ignore_merges"] = True
    return {"version": "1.0", "added_tokens": listed, **stages, "model": model}


def _with_merges(tokenizer: Tokenizer, ranks: Any) -> Stage:
    """These formats join any two neighbours that make a token, so list every way to cut each token in two."""
    vocab = {token: id_ for id_ in range(len(ranks)) if (token := tokenizer.id_to_token(id_))}
    joinable = [
        token for token, id_ in vocab.items() if ranks[id_] != NO_MERGE and token not in tokenizer.special_tokens
    ]
    merges = [
        [token[:at], token[at:]]
        for token in sorted(joinable, key=lambda token: ranks[vocab[token]])
        for at in range(1, len(token))
        if token[:at] in vocab and token[at:] in vocab
    ]
    return {"type": "BPE", "unk_token": None, "vocab": vocab, "merges": merges}


def _sentencepiece_stages(tokenizer: Tokenizer, options: Stage) -> Stage:
    for option in ("precompiled_charsmap", "remove_extra_whitespaces", "treat_whitespace_as_suffix"):
        if options.get(option):
            raise ModelError(f"{tokenizer.path} uses {option}, which cannot be rewritten. Give the device that file.")
    space = options["space"]
    prefix = [{"type": "Prepend", "prepend": space}] if options["add_dummy_prefix"] else []
    return {
        "normalizer": sequence([*prefix, replace(" ", space)], "normalizers"),
        "decoder": sequence([replace(space, " "), {"type": "ByteFallback"}, {"type": "Fuse"}], "decoders"),
    }
