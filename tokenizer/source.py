"""A tokenizer's file, with those beside it that change its ids."""

from pathlib import Path
from typing import NamedTuple

from tokenizer.configs import find_model_type, read_config
from tokenizer.errors import naming
from tokenizer.fields import Fields
from tokenizer.files import MERGES, VOCABULARY, read_whole

SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
CONFIG, SPECIAL_TOKENS, ADDED_TOKENS = SIDE_FILES
# The files that transformers reads. One of another name may lie beside any model's settings.
_OF_TRANSFORMERS = ("tokenizer.json", "tokenizer.model", VOCABULARY)


class Source(NamedTuple):
    path: Path
    data: bytes
    beside: dict[str, bytes]  # by name
    model_type: str = ""  # where transformers builds the stages itself, by the model's family

    @classmethod
    def read(cls, path: Path) -> "Source":
        data = read_whole(path)
        if path.name not in _OF_TRANSFORMERS:
            return cls(path, data, {})
        beside = {}
        for name in (*SIDE_FILES, *[MERGES] * (path.name == VOCABULARY)):
            if path.with_name(name).is_file():
                with naming(name):
                    beside[name] = read_whole(path.with_name(name))
        return cls(path, data, beside, find_model_type(path.parent) if beside and path.name != "tokenizer.json" else "")

    def contents(self) -> list[bytes]:
        """All that the ids depend on."""
        labelled = (f"\0{name}\0{self.model_type}\0".encode() + data for name, data in self.beside.items())
        return [self.data, *labelled]

    def settings(self, name: str) -> Fields:
        """Empty if there is no such file."""
        return read_config(self.beside.get(name, b"{}"), name)
