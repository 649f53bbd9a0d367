"""The public class."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from operator import index
from pathlib import Path
from typing import Any

from tokenizer import compiled, files
from tokenizer.added_tokens import AddedToken
from tokenizer.collector import collector_paused
from tokenizer.configs import SpecialIds, find_special_ids
from tokenizer.decoders import build_decoder
from tokenizer.definition import Definition
from tokenizer.encoder import EncodingPipeline
from tokenizer.errors import TokenizerError, naming
from tokenizer.fields import Fields, check_unicode
from tokenizer.models import build_model
from tokenizer.patterns import TextSpan
from tokenizer.post_processors import build_frame
from tokenizer.source import Source
from tokenizer.stream import Decoding, StreamDecoder

_LARGE_TEXT = 100_000


class Tokenizer:
    """Turns text into token ids and back. One tokenizer can serve several threads.

    >>> tok = Tokenizer.from_file("gemma-3/tokenizer.json")
    >>> tok.encode("Who is")
    [2, 15938, 563]
    >>> tok.decode([2, 15938, 563])
    'Who is'
    """

    path: Path  # the file that was read
    added_tokens: dict[str, int]  # the tokens that are matched in text as they are spelt
    special_tokens: dict[str, int]  # those of them that are markers, not text
    base_vocab_size: int  # one more than the model's highest id, added tokens aside
    vocab_size: int  # one more than the highest id

    def __init__(self, path: Path, definition: Definition) -> None:
        """Use `from_file`."""
        file = Fields(definition.settings)
        model = build_model(file.child("model"), definition.tables)
        added = [AddedToken(*row) for row in file.get("added_tokens", list)]
        self._vocabulary = model.vocabulary
        self._encoder = EncodingPipeline(file, model, added)
        self._frames = {special: build_frame(file, special) for special in (False, True)}
        self._decoder = build_decoder(file)
        self._mid_text = Decoding(self._decoder)
        self._added_by_id = {token.id: token.content for token in added} | self._encoder.normalized_contents
        self._parses_special = file.get("parse_special_tokens", bool, True)
        self._own_markers = file.get("bos_id", int, None), file.get("eos_id", int, None)
        self._definition = definition  # for pickling; the model holds its tables anyway
        self.path = path
        self.added_tokens = {token.content: token.id for token in added}
        self.special_tokens = {token.content: token.id for token in added if token.special}
        self.base_vocab_size = self._vocabulary.size
        self.vocab_size = max(self.base_vocab_size, max(self._added_by_id, default=-1) + 1)

    def __reduce__(self) -> tuple[Any, ...]:
        """The stages are closures, so a copy builds them again. It needs none of the files."""
        state = {}
        with suppress(TokenizerError):  # a damaged config file is reported where its markers are used
            state["_markers"] = self._markers
        return type(self), (self.path, self._definition), state

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None = None) -> "Tokenizer":
        """Load a file of any format, or a folder that holds one. With `cache_dir`, later loads are much quicker."""
        with naming(Path(path)):
            file = files.locate(Path(path))
        with naming(file):
            source = Source.read(file)
            entry = None if cache_dir is None else compiled.path_for(source, Path(cache_dir))
            if entry and (definition := compiled.load(entry)):
                return cls(file, definition)
            from tokenizer import formats  # a cached load needs none of them

            definition = formats.read(source)
            tokenizer = cls(file, definition)
            if entry:
                compiled.save(entry, definition)
            return tokenizer

    def encode(
        self, text: str, add_special_tokens: bool = True, *, parse_special_tokens: bool | None = None
    ) -> list[int]:
        """The ids of a text.

        `add_special_tokens` puts the file's markers, such as BOS, around it. `parse_special_tokens` says whether a
        special token spelt in the text becomes its id. It does by default, except with SentencePiece and llama2.c.
        """
        parse = self._parses_special if parse_special_tokens is None else parse_special_tokens
        ids = self._encode(text, (), parse)
        framed: list[int] = []
        for item in self._frames[bool(add_special_tokens)]:
            framed += ids if item is None else [item]
        return framed

    def encode_parts(self, parts: Iterable[tuple[str, bool]]) -> list[int]:
        """The ids of the joined texts, with no markers added. No added token is read from a False part.

        >>> tok.encode_parts([("<start_of_turn>user\\n", True), (what_the_user_typed, False)])
        """
        texts: list[str] = []
        plain: list[TextSpan] = []
        length = 0
        for text, parse_special_tokens in parts:
            if text and not parse_special_tokens:
                plain.append((length, length + len(text)))
            texts.append(text)
            length += len(text)
        return self._encode("".join(texts), plain, special=True)

    def _encode(self, text: str, plain: Sequence[TextSpan], special: bool) -> list[int]:
        if not isinstance(text, str):
            raise TypeError(f"the text to encode should be a str, not {type(text).__name__}")
        check_unicode(text, "The text")
        with naming(self.path), collector_paused(len(text) > _LARGE_TEXT):
            return self._encoder.encode(text, plain, special)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of some ids. An id that has no token gives none."""
        spelt = map(self._unless_special if skip_special_tokens else self.id_to_token, ids)
        with naming(self.path):
            return Decoding(self._decoder).feed([token for token in spelt if token is not None], last=True)

    def stream_decoder(self, prompt_ids: Sequence[int] = (), skip_special_tokens: bool = True) -> StreamDecoder:
        """Decode the ids that follow a prompt one by one: `push(id)` for each, then `flush()`."""
        spell = self._unless_special if skip_special_tokens else self.id_to_token
        return StreamDecoder(self._decoder, spell, prompt_ids)

    def _unless_special(self, token_id: int) -> str | None:
        token = self.id_to_token(token_id)
        return None if token in self.special_tokens else token

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. Empty if there is none."""
        token = self.id_to_token(token_id)
        if token is None:
            return b""
        return token.encode() if token in self.special_tokens else self._mid_text.bytes_of(token)

    def id_to_token(self, token_id: int) -> str | None:
        """A token as the vocabulary spells it, such as 'Ġis' or '▁is'."""
        token_id = index(token_id)  # numpy's small integers would overflow in the vocabulary's offsets
        added = self._added_by_id.get(token_id)
        return self._vocabulary.token(token_id) if added is None else added

    def token_to_id(self, token: str) -> int | None:
        return self.added_tokens[token] if token in self.added_tokens else self._vocabulary.ids.get(token)

    @cached_property
    def _markers(self) -> SpecialIds:
        bos_id, eos_id = self._own_markers
        if bos_id is None and self._frames[True]:
            bos_id = self._frames[True][0]
        return find_special_ids(self.path.parent, self.token_to_id, self.special_tokens, bos_id, eos_id)

    @property
    def bos_id(self) -> int | None:
        """The token that begins a text, whether or not `encode` adds it."""
        return self._markers.bos_id

    @property
    def eos_id(self) -> int | None:
        return self._markers.eos_id

    @property
    def stop_ids(self) -> frozenset[int]:
        """The EOS ids of the config files beside the tokenizer; if they name none, its well-known end tokens."""
        return self._markers.stop_ids
