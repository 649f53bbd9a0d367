"""Tokens to text. Every step works incrementally, so streaming and one-shot decoding are the same code."""

import codecs
import re
from collections.abc import Callable
from functools import partial

from tokenizer import byte_level
from tokenizer.fields import Fields
from tokenizer.patterns import Literal, Pattern, read_pattern
from tokenizer.pre_tokenizers import prepend_scheme

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2}|\+[0-9A-Fa-f])>")
_CLEANUPS = [(" " + mark, mark) for mark in ".?!,"] + [(" ' ", "'"), (" n't", "n't"), (" 'm", "'m")]
_CLEANUPS += [(" do not", " don't"), (" 's", "'s"), (" 've", "'ve"), (" 're", "'re")]


class DecoderStep:
    """One decoder, with the state of one text. A fresh copy is made for each."""

    fuses = False  # whether all that it gives out is one token, in fragments
    first = True

    def feed(self, tokens: list[str], last: bool) -> list[str]:
        """What is certain now that these tokens have come."""
        if self.first and tokens:
            self.first = False
            return [self.rewrite_first(tokens[0]), *map(self.rewrite, tokens[1:])]
        return list(map(self.rewrite, tokens))

    def rewrite(self, token: str) -> str:
        """A token in the middle of a text. Bytes that are not UTF-8 by themselves are escaped as surrogates."""
        return token

    def rewrite_first(self, token: str) -> str:
        return self.rewrite(token)

    def on_fragments(self) -> "DecoderStep":
        """This step for use after one that fuses."""
        return _Gathered(self)


class _Gathered(DecoderStep):
    """Waits for the whole text. No published tokenizer needs this."""

    def __init__(self, step: DecoderStep) -> None:
        self._step = step
        self._held: list[str] = []

    def feed(self, tokens: list[str], last: bool) -> list[str]:
        self._held += tokens
        return self._step.feed(["".join(self._held)], last) if last else []


class _Fuse(DecoderStep):
    fuses = True

    def on_fragments(self) -> DecoderStep:
        return self


class _ByteLevel(DecoderStep):
    fuses = True

    def __init__(self) -> None:
        self._held = b""  # the start of a character

    def feed(self, tokens: list[str], last: bool) -> list[str]:
        data = self._held + b"".join(map(byte_level.from_alphabet, tokens))
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._held = data[used:]
        return [text]

    def rewrite(self, token: str) -> str:
        return byte_level.from_alphabet(token).decode(errors="surrogateescape")


class _ByteFallback(DecoderStep):
    """One bad byte turns its whole run into U+FFFD, so a run is held until it ends."""

    def __init__(self) -> None:
        self._run = bytearray()

    def feed(self, tokens: list[str], last: bool) -> list[str]:
        result = []
        for token in tokens:
            if byte := _BYTE_TOKEN.fullmatch(token):
                self._run.append(int(byte[1], 16))
            else:
                result += [*self._end_run(), token] if self._run else [token]
        return result + self._end_run() if last and self._run else result

    def _end_run(self) -> list[str]:
        run, self._run = self._run, bytearray()
        try:
            return [run.decode()]
        except UnicodeDecodeError:
            return ["\ufffd"] * len(run)

    def rewrite(self, token: str) -> str:
        return _escape_byte_token(token)


def _escape_byte_token(token: str) -> str:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes([int(byte[1], 16)]).decode(errors="surrogateescape") if byte else token


class _Replace(DecoderStep):
    def __init__(self, pattern: Pattern, content: str) -> None:
        self._pattern, self._content = pattern, content

    def rewrite(self, token: str) -> str:
        return self._pattern.replace(token, self._content)

    def on_fragments(self) -> DecoderStep:
        return self if isinstance(self._pattern, Literal) and len(self._pattern.text) == 1 else _Gathered(self)


class _Strip(DecoderStep):
    def __init__(self, content: str, start: int, stop: int) -> None:
        self._content, self._start, self._stop = content, start, stop

    def rewrite(self, token: str) -> str:
        start = min(self._start, len(token) - len(token.lstrip(self._content)))
        return token[start : max(len(token) - self._stop, len(token.rstrip(self._content)))]

    def on_fragments(self) -> DecoderStep:
        return _StripEnds(self._content, self._start, self._stop)


class _StripEnds(DecoderStep):
    def __init__(self, content: str, start: int, stop: int) -> None:
        self._content, self._left_to_strip, self._stop = content, start, stop
        self._held = ""

    def feed(self, tokens: list[str], last: bool) -> list[str]:
        text = self._held + "".join(tokens)
        start = min(self._left_to_strip, len(text) - len(text.lstrip(self._content)))
        text = text[start:]
        self._left_to_strip = 0 if text else self._left_to_strip - start
        end = max(len(text) - self._stop, len(text.rstrip(self._content)))
        self._held = text[end:]
        return [text[:end]]


class _MetaspaceDecoder(DecoderStep):
    def __init__(self, mark: str, prepends: bool) -> None:
        self._mark, self._in_first = mark, "" if prepends else " "

    def rewrite(self, token: str) -> str:
        return token.replace(self._mark, " ")

    def rewrite_first(self, token: str) -> str:
        return token.replace(self._mark, self._in_first)

    def on_fragments(self) -> DecoderStep:
        return _Replace(Literal(self._mark), self._in_first)


def _clean_up(text: str) -> str:
    for old, new in _CLEANUPS:
        text = text.replace(old, new)
    return text


class _WordPiece(DecoderStep):
    def __init__(self, prefix: str, cleanup: bool) -> None:
        self._prefix, self._cleanup = prefix, cleanup

    def rewrite(self, token: str) -> str:
        return self.rewrite_first(token.removeprefix(self._prefix) if token.startswith(self._prefix) else " " + token)

    def rewrite_first(self, token: str) -> str:
        return _clean_up(token) if self._cleanup else token


class _Spaces(DecoderStep):
    """What a file with no decoder gets."""

    def rewrite(self, token: str) -> str:
        return " " + token

    def rewrite_first(self, token: str) -> str:
        return token


class _EndOfWord(DecoderStep):
    """The suffix becomes a space, except in the last token."""

    def __init__(self, suffix: str) -> None:
        self._suffix = suffix
        self._held: list[str] = []

    def feed(self, tokens: list[str], last: bool) -> list[str]:
        tokens = self._held + tokens
        self._held = tokens[-1:]
        ending = [token.replace(self._suffix, "") for token in self._held if last]
        return [*map(self.rewrite, tokens[:-1]), *ending]

    def rewrite(self, token: str) -> str:
        return token.replace(self._suffix, " ")


class _CTC(DecoderStep):
    def __init__(self, pad: str, delimiter: str, cleanup: bool) -> None:
        self._pad, self._delimiter, self._cleanup = pad, delimiter, cleanup
        self._previous: str | None = None

    def feed(self, tokens: list[str], last: bool) -> list[str]:
        result = []
        for token in tokens:
            if token != self._previous and (text := self.rewrite(token)):
                result.append(text)
            self._previous = token
        return result

    def rewrite(self, token: str) -> str:
        token = token.replace(self._pad, "")
        return _clean_up(token).replace(self._delimiter, " ") if self._cleanup else token


class _SentencePiece(DecoderStep):
    """As the sentencepiece library decodes: each bad byte is one U+FFFD, and the first piece loses its ▁."""

    fuses = True

    def __init__(self, stage: Fields) -> None:
        self._squeezes = stage.get("remove_extra_whitespaces", bool)
        self._at_start = self._squeezes or stage.get("add_dummy_prefix", bool)
        self._unknown, self._surface = stage.get("unk_piece", str), stage.get("unk_surface", str)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape")

    def feed(self, tokens: list[str], last: bool) -> list[str]:
        pieces = []
        for token in tokens:
            pieces.append(self.rewrite(token.removeprefix("▁") if self._at_start else token))
            self._at_start &= self._squeezes and not pieces[-1]
        text = self._utf8.decode("".join(pieces).encode(errors="surrogateescape"), last)
        return [re.sub("[\udc80-\udcff]", "\ufffd", text)]

    def rewrite(self, token: str) -> str:
        return self._surface if token == self._unknown else _escape_byte_token(token).replace("▁", " ")


StepMaker = Callable[[], DecoderStep]

_BUILDERS: dict[str, Callable[[Fields], list[StepMaker]]] = {
    "BPEDecoder": lambda stage: [partial(_EndOfWord, stage.get("suffix", str))],
    "ByteFallback": lambda _: [_ByteFallback],
    "ByteLevel": lambda _: [_ByteLevel],
    "CTC": lambda stage: [
        partial(_CTC, stage.get("pad_token", str), stage.get("word_delimiter_token", str), stage.get("cleanup", bool))
    ],
    "Fuse": lambda _: [_Fuse],
    "Metaspace": lambda stage: [
        partial(_MetaspaceDecoder, stage.character("replacement"), prepend_scheme(stage) != "never")
    ],
    "Replace": lambda stage: [partial(_Replace, read_pattern(stage), stage.get("content", str))],
    "SentencePiece": lambda stage: [partial(_SentencePiece, stage)],
    "Strip": lambda stage: [
        partial(_Strip, stage.character("content"), stage.get("start", int), stage.get("stop", int))
    ],
    "WordPiece": lambda stage: [partial(_WordPiece, stage.get("prefix", str), stage.get("cleanup", bool))],
}
_UNTYPED = {"suffix": "BPEDecoder", "prefix": "WordPiece", "pad_token": "CTC", "pattern": "Replace", "stop": "Strip"}


def build_decoder(file: Fields) -> list[StepMaker]:
    return file.stages("decoder", "decoders", _BUILDERS, _UNTYPED) if file.has("decoder") else [_Spaces]
