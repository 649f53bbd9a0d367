"""The one error of this package."""


class TokenizerError(ValueError):
    """A tokenizer's file cannot be used, or a text cannot be encoded with it."""
