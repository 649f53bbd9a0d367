"""The third stage: a word to token ids."""

from tokenizer.definition import Tables
from tokenizer.fields import Fields
from tokenizer.models.base import SubwordModel
from tokenizer.models.bpe import BPE
from tokenizer.models.ranked_bpe import RankedBPE
from tokenizer.models.unigram import Unigram
from tokenizer.models.word_piece import WordLevel, WordPiece

_MODELS: dict[str, type[SubwordModel]] = {
    "BPE": BPE,
    "RankedBPE": RankedBPE,
    "Unigram": Unigram,
    "WordLevel": WordLevel,
    "WordPiece": WordPiece,
}


def build_model(fields: Fields, tables: Tables) -> SubwordModel:
    return _MODELS[fields.choice("type", _MODELS)](fields, tables)
