"""Recognises a tokenizer file by its content, and reads it into a `Definition`."""

import re

from tokenizer.collector import collector_paused
from tokenizer.definition import Definition
from tokenizer.errors import TokenizerError
from tokenizer.fields import Fields, parse_json
from tokenizer.files import VOCABULARY
from tokenizer.formats import llama2c, sentencepiece, side_files, tiktoken, tokenizer_json, vocab_and_merges
from tokenizer.sniffing import opening_text
from tokenizer.source import Source

_EXPECTED = "Give a tokenizer.json, or a tiktoken, SentencePiece, Tekken or llama2.c tokenizer."


@collector_paused()
def read(source: Source) -> Definition:
    if source.path.name == VOCABULARY:
        definition = tokenizer_json.read(Fields(vocab_and_merges.combine_files(source)))
    else:
        definition = _read_file(source.data)
    return side_files.amend(definition, source) if source.beside else definition


def _read_file(data: bytes) -> Definition:
    if not data:
        raise TokenizerError(f"the file is empty. {_EXPECTED}")
    if llama2c.recognises(data):
        return llama2c.read(data)
    if sentencepiece.recognises(data):
        return sentencepiece.read(data)
    start = opening_text(data)
    if start.startswith(("{", "[")):
        return _read_json(Fields(parse_json(data)))
    if re.match(r"[A-Za-z0-9+/]+=*[ \t]+[0-9]+\s", start):
        return tiktoken.read_tiktoken(data)
    raise TokenizerError(f"this is not a tokenizer in any known format. {_EXPECTED}")


def _read_json(file: Fields) -> Definition:
    if file.has("config") and file.has("vocab"):
        return tiktoken.read_tekken(file)
    if not file.has("model"):
        raise TokenizerError(f'this JSON has no "model", so it is not a tokenizer. {_EXPECTED}')
    return tokenizer_json.read(file)
