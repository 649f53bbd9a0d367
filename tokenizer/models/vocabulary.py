"""A model's tokens, kept as one string. The dictionary of them is built only for a model that needs it."""

from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain
from zlib import crc32

from tokenizer.byte_level import BYTE_TOKENS
from tokenizer.definition import Tables
from tokenizer.errors import TokenizerError
from tokenizer.models.chains import END


def pack_vocabulary(tokens: Sequence[str], ids: Sequence[int] | None = None) -> Tables:
    """`ids` is needed only where a token's id is not its index."""
    text = "\0".join(["", *tokens, ""])
    if text.count("\0") > len(tokens) + 1:
        spare = (chr(code) for code in chain(range(0xD800), range(0xE000, 0x110000)) if chr(code) not in text)
        if (separator := next(spare, None)) is None:
            raise TokenizerError("model.vocab uses every Unicode character, which is not supported.")
        text = separator.join(["", *tokens, ""])
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        raise TokenizerError(f"model.vocab has half a surrogate pair, {text[error.start]!a}.") from None
    return {
        "text": array("B", encoded),
        "lengths_so_far": array("I", accumulate(map(len, tokens), initial=0)),
        "ids": array("I", ids or ()),
    }


class Vocabulary:
    def __init__(self, tables: Tables) -> None:
        self.text = str(tables["text"], "utf-8")  # every token between two separators
        self.separator = self.text[0]
        self._lengths_so_far = tables["lengths_so_far"]
        self._ids = tables["ids"]
        self._latest, self._earlier = tables.get("latest_token", ()), tables.get("earlier_token", ())
        self.count = len(self._lengths_so_far) - 1
        self.size = max(self._ids) + 1 if self._ids else self.count

    @cached_property
    def tokens(self) -> list[str]:
        return self.text.split(self.separator)[1:-1]

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens, self._ids or range(self.count), strict=True))

    @cached_property
    def _indices(self) -> dict[int, int]:
        return {token_id: index for index, token_id in enumerate(self._ids)}

    def shares_ids(self) -> bool:
        return len(self._indices) < len(self._ids)

    def token(self, token_id: int) -> str | None:
        index = self._indices.get(token_id, -1) if self._ids else token_id
        return self._token_at(index) if 0 <= index < self.count else None

    def _token_at(self, index: int) -> str:
        return self.text[self._lengths_so_far[index] + index + 1 : self._lengths_so_far[index + 1] + index + 1]

    def find(self, token: str) -> int | None:
        """`ids.get` without building `ids`, for a vocabulary that has an index."""
        index = self._latest[crc32(token.encode()) % len(self._latest)]
        while index != END:
            if self._token_at(index) == token:
                return self._ids[index] if self._ids else index
            index = self._earlier[index]
        return None


def byte_ids(ids: dict[str, int]) -> list[int | None]:
    return [ids.get(token) for token in BYTE_TOKENS]


def as_bytes(text: str, ids_of_bytes: Sequence[int | None]) -> list[int] | None:
    """The byte tokens of a text, if the vocabulary has them all."""
    found = [ids_of_bytes[byte] for byte in text.encode()] if ids_of_bytes else [None]
    return None if None in found else found  # type: ignore[return-value]
