"""The one error of this package."""

from collections.abc import Iterator
from contextlib import contextmanager


class TokenizerError(ValueError):
    """A tokenizer's file cannot be used, or a text cannot be encoded with it."""


@contextmanager
def naming(file: object) -> Iterator[None]:
    try:
        yield
    except TokenizerError as error:
        raise TokenizerError(f"{file}: {error}") from None
