"""Text to token ids and back, as Hugging Face's `tokenizers` does it, in Python."""

from tokenizer.errors import TokenizerError
from tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer", "TokenizerError"]
