"""GPT-2's way to spell any bytes with printable characters, and SentencePiece's `<0x0A>` byte tokens."""

import codecs


def _alphabet() -> str:
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return "".join(chr(byte if byte in printable else next(spare)) for byte in range(256))


ALPHABET = _alphabet()
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_BYTES = {ord(character): byte for byte, character in enumerate(ALPHABET)}


def bytes_to_alphabet(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", ALPHABET)[0]


def to_alphabet(text: str) -> str:
    return codecs.charmap_decode(text.encode(), "strict", ALPHABET)[0]


def from_alphabet(token: str) -> bytes:
    """A token with any character outside the alphabet stands for itself."""
    try:
        return codecs.charmap_encode(token, "strict", _BYTES)[0]
    except UnicodeEncodeError:
        return token.encode()
