"""What every model offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tokenizer.definition import Tables
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields
from tokenizer.models.vocabulary import Vocabulary


class SubwordModel(ABC):
    # Cuts a word where no token can reach across, if the model knows such places. The pieces repeat; lines do not.
    subdivide: Callable[[str], list[str]] | None = None

    def __init__(self, fields: Fields, tables: Tables) -> None:
        self.vocabulary = Vocabulary(tables)

    @abstractmethod
    def encode(self, word: str) -> Sequence[int]: ...

    def encode_many(self, words: list[str]) -> list[Sequence[int]]:
        return list(map(self.encode, words))


def no_unknown_token(text: str) -> TokenizerError:
    return TokenizerError(f"the vocabulary has no token for {text[:20]!r}, and lacks the model's unknown token.")
