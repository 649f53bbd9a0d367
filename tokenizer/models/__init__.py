"""The third stage: a word to token ids."""

from tokenizer.definition import Tables
from tokenizer.fields import Fields
from tokenizer.models.base import Model
from tokenizer.models.bpe import BPE
from tokenizer.models.ranked_bpe import RankedBPE
from tokenizer.models.unigram import Unigram
from tokenizer.models.word_piece import WordLevel, WordPiece

_MODELS: dict[str, type[Model]] = {
    "BPE": BPE,
    "RankedBPE": RankedBPE,
    "Unigram": Unigram,
    "WordLevel": WordLevel,
    "WordPiece": WordPiece,
}


def build_model(fields: Fields, tables: Tables) -> Model:
    return _MODELS[fields.choice("type", _MODELS)](fields, tables)
