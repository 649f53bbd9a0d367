"""`Model.embed`: texts in, one array out."""

import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from runner.embedding.embedder import LONG_GROUP, Embedder, Style
from runner.errors import InputError


def embed_texts(embedder: Embedder, texts: str | Iterable[str], style: Style, truncate: bool) -> np.ndarray:
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise InputError(f"texts must be a text or a list of them, not {reprlib.repr(texts)}.")
    cut: list[int] = []

    def encoded() -> Iterator[list[int]]:
        for index, text in enumerate([texts] if isinstance(texts, str) else texts):
            if not isinstance(text, str):
                raise InputError(f"texts[{index}] is {reprlib.repr(text)}, but must be text.")
            try:
                ids, was_cut = embedder.encode(text, style, truncate)
            except InputError as error:
                raise type(error)(f"texts[{index}]: {error}") from None
            if was_cut:
                cut.append(index)
            yield ids

    empty = np.empty((0, style.dimensions or embedder.dimensions), np.float32)
    vectors = np.concatenate([empty, *embedder.vectors(encoded(), style, LONG_GROUP)])
    if cut:
        warnings.warn(embedder.cut_notice(len(cut), len(vectors), f"texts[{cut[0]}]"), stacklevel=3)
    return vectors[0] if isinstance(texts, str) else vectors
