"""An embedding model with its tokenizer."""

import reprlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.embedding.decoder import HeadlessDecoder
from runner.embedding.encoder import Encoder
from runner.embedding.pooling import pool, unit_length
from runner.errors import ContextError, InputError, ModelError
from runner.program import Program
from runner.program.format import ENCODER_METADATA, checked_context, embeds, require_job
from runner.program.pipeline import Pipeline
from runner.sizes import checked_count
from runner.tokenizing import open_tokenizer, tokenizer_errors
from tokenizer import Tokenizer

# Texts are tokenized and run in groups of about so many tokens, which bounds the memory. A group's last call is seldom
# full, so long ones are a little faster. Short ones let progress show and other threads take a turn.
LONG_GROUP, SHORT_GROUP = 16384, 2048
# Of a long text, only so many characters for each wanted token are encoded at first. That will do if they give
# `_MARGIN` tokens to spare, since the place of the cut can change only the tokens near it.
_CHARACTERS_PER_TOKEN, _MARGIN = 8, 128


class Style(NamedTuple):
    """How one request's texts are embedded. `Embedder.style` makes it."""

    prompt: str
    skipped: int  # tokens at the start that pooling leaves out
    dimensions: int | None
    normalize: bool


class Tokens(NamedTuple):
    ids: list[int]
    was_cut: bool


class Embedder:
    """Threads may share it. `context` is the most tokens of a text, by default the model's own limit."""

    def __init__(
        self,
        program: Program,
        tokenizer: Tokenizer | Path,
        *,
        runtime: str = "auto",
        threads: int | None = None,
        context: int | None = None,
    ) -> None:
        require_job("embed", embeds(program), program.path)
        self.program, self.pipeline = program, Pipeline.read(program)
        self.tokenizer = open_tokenizer(tokenizer)
        with tokenizer_errors(ModelError):
            self._opening, self._closing = markers(self.tokenizer)
        wanted = self.pipeline.longest if context is None else checked_context(context)
        self._layers = layers = _open_layers(program, self.pipeline, runtime, threads)
        self._lock, self._closed = threading.Lock(), False
        self.runtime, self.dimensions = layers.runtime, self.pipeline.dimensions
        self.context = min(wanted, layers.longest)
        self._room = self.context - len(self._opening) - len(self._closing)
        self.notices = [notice for notice in [self.runtime.notice] if notice]  # for the user, once
        if self.context < wanted:
            self.notices.append(f"This file holds {self.context:,} tokens, so texts are cut there, not at {wanted:,}.")
        self._check_fit()

    def _check_fit(self) -> None:
        path, layers = self.program.path, self._layers
        if self.tokenizer.base_vocab_size > layers.vocab_size:
            raise ModelError(
                f"{self.tokenizer.path} has {self.tokenizer.base_vocab_size:,} tokens but {path} has only "
                f"{layers.vocab_size:,}. Use the tokenizer that the model was exported with."
            )
        if self.dimensions > layers.width * len(self.pipeline.pooling):
            raise ModelError(f"{path} is damaged: it declares more dimensions than it has. Export it again.")
        if self._room < 1:
            raise InputError(f"A context of {self.context} holds only the markers of {path}. Give a longer one.")

    def style(
        self,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> Style:
        """Check a request's options. None leaves each to the model."""
        if prompt is not None and prompt_name is not None:
            raise InputError("A prompt and a prompt's name were both given. Give only one.")
        if not isinstance(prompt, str | None):
            raise InputError(f"prompt is {reprlib.repr(prompt)}, but must be text.")
        if normalize not in (None, True, False):
            raise InputError(f"normalize is {reprlib.repr(normalize)}, but must be true or false.")
        if prompt is None:
            prompt = self._named_prompt(self.pipeline.default_prompt if prompt_name is None else prompt_name)
        return Style(
            prompt,
            self._prompt_tokens(prompt),
            None if dimensions is None else checked_count("dimensions", dimensions, 1, self.dimensions),
            self.pipeline.normalize if normalize is None else normalize,
        )

    def _named_prompt(self, name: str | None) -> str:
        prompts = self.pipeline.prompts
        if name is not None and name not in list(prompts):
            raise InputError(
                f"This model has no prompt named {reprlib.repr(name)}. "
                f"Use one of {', '.join(prompts)}, or give the prompt's own text."
            )
        return "" if name is None else prompts[name]

    def _prompt_tokens(self, prompt: str) -> int:
        """How many tokens pooling leaves out: those of the prompt alone, less a closing marker."""
        ids, was_cut = self._encode(prompt)
        if was_cut or len(ids) == self.context:
            raise InputError(f"The prompt fills the {self.context:,} tokens that this model reads. Shorten it.")
        if self.pipeline.include_prompt or not prompt or not ids:
            return 0
        return len(ids) - (ids[-1] in self.tokenizer.special_tokens.values())

    def encode(self, text: str, style: Style, truncate: bool = True) -> Tokens:
        """The prompt and the text between the model's markers, cut to its context."""
        return self._checked(self._encode(style.prompt + text), truncate)

    def is_framed(self, ids: list[int]) -> bool:
        """Whether the ids lie between the model's markers. Without markers nothing shows whose ids they are."""
        opening, closing = self._opening, self._closing
        ends = ids[: len(opening)] + ids[max(len(ids) - len(closing), len(opening)) :]
        return bool(ends) and ends == opening + closing

    def cut(self, ids: list[int], truncate: bool = True) -> Tokens:
        """`encode` for ids that are framed already."""
        return self._checked(self._framed(ids[len(self._opening) : len(ids) - len(self._closing)]), truncate)

    def _encode(self, text: str) -> Tokens:
        enough = self._room + _MARGIN
        size = enough * _CHARACTERS_PER_TOKEN
        with tokenizer_errors(InputError):
            while True:
                ids = self.tokenizer.encode(text[-size:] if self.pipeline.cut_left else text[:size], False)
                if size >= len(text) or len(ids) >= enough:
                    return self._framed(ids)
                size *= 4

    def _framed(self, ids: list[int]) -> Tokens:
        kept = ids[-self._room :] if self.pipeline.cut_left else ids[: self._room]
        return Tokens(self._opening + kept + self._closing, len(kept) < len(ids))

    def _checked(self, tokens: Tokens, truncate: bool) -> Tokens:
        ids, size = tokens.ids, self._layers.vocab_size
        if tokens.was_cut and not truncate:
            raise ContextError(f"The text has more than the {self.context:,} tokens that this model reads. Split it.")
        if not ids:
            raise InputError("The text has no tokens, and this model adds none of its own. Leave it out.")
        if min(ids) < 0 or max(ids) >= size:
            stray = min(ids) if min(ids) < 0 else max(ids)
            raise InputError(f"The token {stray} is not among this model's {size:,}. Take it out of the text.")
        return tokens

    def vectors(
        self, texts: Iterable[Sequence[int]], style: Style, group_tokens: int = SHORT_GROUP
    ) -> Iterator[np.ndarray]:
        """float32 [texts, dimensions] for a few texts at a time, in order. They come from `encode` or `cut`."""
        group, tokens = [], 0
        for ids in texts:
            group.append(ids)
            tokens += len(ids)
            if tokens >= group_tokens:
                yield self._run(group, style)
                group, tokens = [], 0
        if group:
            yield self._run(group, style)

    def _run(self, texts: list[Sequence[int]], style: Style) -> np.ndarray:
        modes = self.pipeline.pooling
        pooled = np.empty((len(texts), len(modes), self._layers.width), np.float32)
        with self._lock, np.errstate(all="ignore"):
            if self._closed:
                raise ModelError(f"{self.program.path} has been closed. Load it again.")
            for row, states in zip(pooled, self._layers.hidden_states(texts), strict=True):
                pool(states, modes, style.skipped, row)
        if not np.isfinite(pooled).all():
            raise ModelError(f"{self.program.path} gave numbers that are not finite. Export it again.")
        return self._shaped(pooled.reshape(len(texts), -1), style)

    def _shaped(self, vectors: np.ndarray, style: Style) -> np.ndarray:
        """The model's own cut follows its normalising, as in the reference. One that is asked for comes before."""
        if style.dimensions is None and style.normalize == self.pipeline.normalize:
            return (unit_length(vectors) if style.normalize else vectors)[:, : self.dimensions]
        kept = vectors[:, : style.dimensions or self.dimensions]
        return unit_length(kept) if style.normalize else kept

    def cut_notice(self, count: int, total: int, first: str) -> str:
        """`first` names the first text that was cut."""
        which = f"{count:,} of {total:,} texts were" if count > 1 else "1 text was"
        return (
            f"{which} cut to the {'last' if self.pipeline.cut_left else 'first'} {self.context:,} tokens, which is all "
            f"that this model reads ({'the first is ' * (count > 1)}{first}). Split long texts to embed them whole."
        )

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._layers.close()


def _open_layers(program: Program, pipeline: Pipeline, runtime: str, threads: int | None) -> Encoder | HeadlessDecoder:
    if ENCODER_METADATA in program.metadata:
        return Encoder(program, choice=runtime, threads=threads)
    return HeadlessDecoder(program, runtime, threads, last_only=pipeline.pooling == ["lasttoken"])


def markers(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before a text, and after it."""
    alone, framed = tokenizer.encode(""), tokenizer.encode("a")
    before = next((index for index, token in enumerate(alone) if framed[index] != token), len(alone))
    return alone[:before], alone[before:]
