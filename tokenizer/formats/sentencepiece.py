"""SentencePiece's tokenizer.model: a protocol buffer of scored pieces."""

import base64
import math
import re
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizer.added_tokens import AddedToken
from tokenizer.definition import Definition, Tables
from tokenizer.errors import TokenizerError
from tokenizer.models.merging import NO_MERGE
from tokenizer.models.unigram import UNKNOWN_PENALTY
from tokenizer.models.vocabulary import byte_ids, pack_vocabulary
from tokenizer.post_processors import framing

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_UNIGRAM, _BPE = 1, 2

# The part of sentencepiece_model.proto that encoding needs: name, number, type, default.
_SCHEMA = {
    "Piece": [("piece", 1, "bytes", ""), ("score", 2, "float", "0"), ("type", 3, "int32", "1")],
    "Trainer": [
        ("model_type", 3, "int32", "1"),
        ("treat_whitespace_as_suffix", 24, "bool", "false"),
        ("unk_surface", 44, "bytes", r" \342\201\207 "),
        ("bos_piece", 46, "bytes", "<s>"),
        ("eos_piece", 47, "bytes", "</s>"),
    ],
    "Normalizer": [
        ("precompiled_charsmap", 2, "bytes", ""),
        ("add_dummy_prefix", 3, "bool", "true"),
        ("remove_extra_whitespaces", 4, "bool", "true"),
        ("escape_whitespaces", 5, "bool", "true"),
    ],
    "Model": [
        ("pieces", 1, "Piece", ""),
        ("trainer", 2, "Trainer", ""),
        ("normalizer", 3, "Normalizer", ""),
        ("denormalizer", 5, "Normalizer", ""),
    ],
}


class ScoredToken(NamedTuple):
    text: str
    score: float
    kind: int


def recognises(data: bytes) -> bool:
    """It starts with a piece, which starts with its text, which its score or its type follows."""
    return bool(re.match(rb"\n.\n.", data, re.DOTALL)) and data[4 + data[3] : 5 + data[3]] in (b"\x15", b"\x18")


def _parse(data: bytes) -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

    schema = descriptor_pb2.FileDescriptorProto(name="sentencepiece.proto")
    for name, fields in _SCHEMA.items():
        described = schema.message_type.add(name=name)
        for field_name, number, kind, default in fields:
            label = "LABEL_REPEATED" if field_name == "pieces" else "LABEL_OPTIONAL"
            typed = (
                {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}", "default_value": default}
            )
            described.field.add(name=field_name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    try:
        model = message_factory.GetMessageClass(pool.FindMessageTypeByName("Model")).FromString(data)
    except message.DecodeError:
        model = None
    if model is None or not model.HasField("normalizer"):  # it comes after the pieces
        raise TokenizerError(f"this SentencePiece model is damaged, or cut short at byte {len(data):,}. Get it again.")
    return model


def _text(data: bytes, place: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise TokenizerError(f"{place} is not UTF-8: the file is damaged. Get it again.") from None


def read(data: bytes) -> Definition:
    model = _parse(data)
    trainer, spec = model.trainer, model.normalizer
    if trainer.model_type not in (_UNIGRAM, _BPE):
        raise TokenizerError("trainer_spec.model_type is neither unigram nor BPE, the two that are supported.")
    if model.denormalizer.precompiled_charsmap:
        raise TokenizerError("denormalizer_spec has rules, which are not supported.")
    pieces = [ScoredToken(_text(p.piece, f"piece {index}"), p.score, p.type) for index, p in enumerate(model.pieces)]
    control = {piece.text.encode(): index for index, piece in enumerate(pieces) if piece.kind == CONTROL}
    return define(
        pieces,
        unigram=trainer.model_type == _UNIGRAM,
        bos_id=control.get(trainer.bos_piece),
        eos_id=control.get(trainer.eos_piece),
        options={
            "precompiled_charsmap": base64.b64encode(spec.precompiled_charsmap).decode() or None,
            "add_dummy_prefix": spec.add_dummy_prefix,
            "remove_extra_whitespaces": spec.remove_extra_whitespaces,
            "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
            "space": "▁" if spec.escape_whitespaces else " ",
            "unk_surface": _text(trainer.unk_surface, "trainer_spec.unk_surface"),
        },
    )


def define(
    pieces: Sequence[ScoredToken], *, unigram: bool, bos_id: int | None, eos_id: int | None, options: dict[str, Any]
) -> Definition:
    """`options` are those of the SentencePiece normalizer and decoder."""
    for index, piece in enumerate(pieces):
        if not piece.text or not math.isfinite(piece.score) or not NORMAL <= piece.kind <= BYTE:
            raise TokenizerError(f"piece {index} is damaged. Get the file again.")
    unknown_id = next((index for index, piece in enumerate(pieces) if piece.kind == UNKNOWN), None)
    if unknown_id is None:
        raise TokenizerError("no piece is the unknown one: the file is damaged. Get it again.")
    model, tables = _unigram(pieces) if unigram else _bpe(pieces)
    added = [
        AddedToken(index, piece.text, special=piece.kind == CONTROL, normalized=piece.kind != CONTROL, verbatim=True)
        for index, piece in enumerate(pieces)
        if piece.kind == CONTROL or (piece.kind == USER_DEFINED and not unigram)
    ]
    stage = options | {"type": "SentencePiece"}
    settings = {
        "normalizer": stage | {"user_defined": [piece.text for piece in pieces if piece.kind == USER_DEFINED]},
        "model": model | {"unk_id": unknown_id},
        "post_processor": framing(bos_id),
        "decoder": stage | {"precompiled_charsmap": None, "unk_piece": pieces[unknown_id].text},
        "added_tokens": added,
        "bos_id": bos_id,
        "eos_id": eos_id,
        "parse_special_tokens": False,
    }
    return Definition(settings, pack_vocabulary([piece.text for piece in pieces]) | tables)


def _bpe(pieces: Sequence[ScoredToken]) -> tuple[dict[str, Any], Tables]:
    ranks = {score: rank for rank, score in enumerate(sorted({piece.score for piece in pieces}, reverse=True))}
    model = {
        "type": "RankedBPE",
        "byte_ids": byte_ids({piece.text: index for index, piece in enumerate(pieces) if piece.kind == BYTE}),
        "unused": [piece.text for piece in pieces if piece.kind == UNUSED],
        "cut_at_spaces": any(piece.text == "▁" for piece in pieces),
    }
    merging = (NORMAL, USER_DEFINED, UNUSED)
    return model, {"ranks": array("I", [ranks[p.score] if p.kind in merging else NO_MERGE for p in pieces])}


def _unigram(pieces: Sequence[ScoredToken]) -> tuple[dict[str, Any], Tables]:
    def score(piece: ScoredToken) -> float:
        if piece.kind == USER_DEFINED:
            return 0.1 * (len(piece.text.encode()) - 1)  # a bonus, so that it beats any other way to cut its text
        return piece.score if piece.kind == NORMAL else -math.inf

    model = {
        "type": "Unigram",
        "unk_score": min((piece.score for piece in pieces if piece.kind == NORMAL), default=0.0) - UNKNOWN_PENALTY,
        "byte_fallback": any(piece.kind == BYTE for piece in pieces),
    }
    return model, {"scores": array("f", map(score, pieces))}
