"""SentencePiece's compiled normalization rules: a double-array trie over UTF-8, then the replacements."""

import binascii
import struct
from collections.abc import Iterator

from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields

_HAS_LEAF, _IS_VALUE = 1 << 8, 1 << 31


class CharsMap:
    def __init__(self, stage: Fields) -> None:
        self._damaged = f"{stage.at('precompiled_charsmap')} is damaged."
        try:
            data = binascii.a2b_base64(stage.get("precompiled_charsmap", str, ""))
            size = int.from_bytes(data[:4], "little")
            self._units = struct.unpack_from(f"<{size // 4}I", data, 4) if data else ()
        except (ValueError, struct.error):
            raise TokenizerError(self._damaged) from None
        self._replacements = data[4 + size :]

    def matches(self, data: bytes, start: int = 0) -> Iterator[tuple[int, str]]:
        """The end and the replacement of each rule that applies at `start`, shortest first."""
        units = self._units
        if not units:
            return
        try:
            node = _offset(units[0])
            for position in range(start, len(data)):
                node ^= data[position]
                unit = units[node]
                if not data[position] or unit & (_IS_VALUE | 0xFF) != data[position]:
                    return
                node ^= _offset(unit)
                if unit & _HAS_LEAF:
                    value = units[node] & ~_IS_VALUE
                    yield position + 1, self._replacements[value : self._replacements.index(0, value)].decode()
        except (IndexError, ValueError):
            raise TokenizerError(self._damaged) from None


def _offset(unit: int) -> int:
    return unit >> 10 << (8 if unit & 1 << 9 else 0)
