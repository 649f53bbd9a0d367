"""The last stage of encoding: the special tokens around a text. It comes down to a frame, worked out at load."""

from collections.abc import Callable

from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields, checked

Frame = list[int | None]  # None stands for the text's ids
_Step = Callable[[list[Frame]], list[Frame]]  # a template leaves several parts, which a later step sees as a pair
_MAX_FRAME = 1024


def _token_id(stage: Fields, key: str) -> int:
    pair = stage.get(key, list)
    if len(pair) != 2:
        raise TokenizerError(f"{stage.at(key)} should be a token and its id.")
    return checked(pair[1], int, f"{stage.at(key)}[1]")


def _cls_and_sep(stage: Fields, special: bool, reopen: bool) -> list[_Step]:
    cls, sep = _token_id(stage, "cls"), _token_id(stage, "sep")

    def wrap(parts: list[Frame]) -> list[Frame]:
        return [[*([sep] * reopen if index else [cls]), *part, sep] for index, part in enumerate(parts)]

    return [wrap] if special else []


def _template(stage: Fields, special: bool) -> list[_Step]:
    def fill(parts: list[Frame]) -> list[Frame]:
        if len(parts) not in (1, 2):
            raise TokenizerError(f"{stage.place} comes after a template whose result is neither one text nor two.")
        filled: list[Frame] = []
        for piece in stage.children("single" if len(parts) == 1 else "pair"):
            if piece.has("Sequence"):
                filled.append(parts[piece.child("Sequence").choice("id", ("A", "B")[: len(parts)]) == "B"])
            elif special:
                token = stage.child("special_tokens").child(piece.child("SpecialToken").get("id", str))
                filled.append([checked(value, int, token.at("ids")) for value in token.get("ids", list)])
        return filled

    return [fill]


def build_frame(file: Fields, special: bool) -> Frame:
    """The frame with `add_special_tokens` on or off."""
    builders: dict[str, Callable[[Fields], list[_Step]]] = {
        "BertProcessing": lambda stage: _cls_and_sep(stage, special, reopen=False),
        "ByteLevel": lambda _: [],  # changes only offsets
        "RobertaProcessing": lambda stage: _cls_and_sep(stage, special, reopen=True),
        "TemplateProcessing": lambda stage: _template(stage, special),
    }
    parts: list[Frame] = [[None]]
    untyped = {"single": "TemplateProcessing", "cls": "BertProcessing"}
    for step in file.stages("post_processor", "processors", builders, untyped):
        parts = step(parts)
        if sum(map(len, parts)) > _MAX_FRAME:
            raise TokenizerError(f"post_processor adds more than {_MAX_FRAME:,} tokens to a text.")
    return [item for part in parts for item in part]


def framing(bos_id: int | None, eos_id: int | None = None) -> dict[str, object] | None:
    """The settings of a post-processor that adds these, for the formats that have no such stage."""
    ids = {role: token for role, token in (("bos", bos_id), ("eos", eos_id)) if token is not None}
    if not ids:
        return None
    before, after = ([{"SpecialToken": {"id": role}}] * (role in ids) for role in ("bos", "eos"))
    return {
        "type": "TemplateProcessing",
        "single": [*before, {"Sequence": {"id": "A"}}, *after],
        "special_tokens": {role: {"ids": [token]} for role, token in ids.items()},
    }
