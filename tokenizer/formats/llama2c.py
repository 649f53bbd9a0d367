"""llama2.c's tokenizer.bin: a SentencePiece BPE model written out as (score, length, bytes), with spaces for ▁.

Karpathy's header is the longest token's length. ExecuTorch's has the vocabulary's size, BOS and EOS before that.
"""

import struct

from tokenizer.byte_level import BYTE_TOKENS
from tokenizer.definition import Definition
from tokenizer.errors import TokenizerError
from tokenizer.formats.sentencepiece import BYTE, CONTROL, NORMAL, UNKNOWN, ScoredToken, define

_ENTRY = struct.Struct("<fI")
_LONG_HEADER = struct.Struct("<IiiI")
_MAX_TOKEN_BYTES = 4096
_OPTIONS = {
    "add_dummy_prefix": True,
    "remove_extra_whitespaces": False,
    "treat_whitespace_as_suffix": False,
    "space": "▁",
    "unk_surface": " ⁇ ",
}


def _header_size(data: bytes) -> int | None:
    """There is no magic number: a header ends in the longest length, and the first token's is within it."""
    for size in (_LONG_HEADER.size, 4):
        if len(data) >= size + _ENTRY.size:
            longest, _, first = struct.unpack_from("<IfI", data, size - 4)
            if 0 < first <= longest <= _MAX_TOKEN_BYTES:
                return size
    return None


def recognises(data: bytes) -> bool:
    return _header_size(data) is not None


def _entries(data: bytes, position: int) -> list[tuple[str, float]]:
    entries: list[tuple[str, float]] = []
    while position < len(data):
        try:
            score, length = _ENTRY.unpack_from(data, position)
            (token,) = struct.unpack_from(f"{length}s", data, position + _ENTRY.size)
            entries.append((token.decode().replace(" ", "▁"), score))
        except (struct.error, UnicodeDecodeError):
            raise TokenizerError(
                f"this llama2.c tokenizer is cut short or damaged at token {len(entries)} (byte {position:,}). "
                "Get it again."
            ) from None
        position += _ENTRY.size + length
    return entries


def read(data: bytes) -> Definition:
    long_header = _header_size(data) == _LONG_HEADER.size
    entries = _entries(data, _LONG_HEADER.size if long_header else 4)
    count, bos_id, eos_id, _ = _LONG_HEADER.unpack_from(data) if long_header else (len(entries), 1, 2, 0)
    if count != len(entries) or max(bos_id, eos_id) >= count:
        raise TokenizerError(f"this llama2.c tokenizer is cut short or damaged after {len(entries):,} tokens.")
    kinds = {0: UNKNOWN, bos_id: CONTROL, eos_id: CONTROL}
    byte_tokens = set(BYTE_TOKENS)
    pieces = [
        ScoredToken(text.strip("\n"), score, kinds[index])  # the writer puts BOS and EOS on lines of their own
        if index in kinds
        else ScoredToken(text, score, BYTE if text in byte_tokens else NORMAL)
        for index, (text, score) in enumerate(entries)
    ]
    bos, eos = (token_id if token_id >= 0 else None for token_id in (bos_id, eos_id))
    return define(pieces, unigram=False, bos_id=bos, eos_id=eos, options=_OPTIONS)
