"""The texts of a file, one on each line: as they are, or in JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import PurePath
from typing import Any, NamedTuple, TextIO

from runner.errors import InputError

MAX_LINE_CHARACTERS = 16 << 20
FORMATS = ("lines", "jsonl")
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".txt": "lines"}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a byte that is not UTF-8 is read as half a surrogate pair


class TextLine(NamedTuple):
    number: int  # in the file, from 1
    text: str
    fields: dict[str, Any]  # all that the line holds, the text included


def read_texts(file: TextIO, name: str, kind: str | None, field: str) -> Iterator[TextLine]:
    """Blank lines are passed over. With no `kind`, the name's suffix decides it, or else the first line."""
    kind = kind or _SUFFIXES.get(PurePath(name).suffix.lower())
    for number in count(1):
        if not (line := file.readline(MAX_LINE_CHARACTERS + 1)):
            return
        place, line = f"{name}, line {number:,},", line.removesuffix("\n")
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"{place} has more than {MAX_LINE_CHARACTERS:,} characters, which is the limit. Split it.")
        if _NOT_TEXT.search(line):
            raise InputError(f"{place} is not UTF-8 text. Convert it to UTF-8.")
        line = line.removeprefix("\ufeff")  # on any line, since files may have been joined
        if line.strip():
            kind = kind or ("jsonl" if re.match(r'\s*\[?\s*\{\s*"', line) else "lines")
            fields = _fields(line, field, place) if kind == "jsonl" else {field: line}
            yield TextLine(number, fields[field], fields)


def _fields(line: str, field: str, place: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        value = None
    fields = {field: value} if isinstance(value, str) else value
    if not isinstance(fields, dict):
        raise InputError(
            f"{place} is not a JSON object. Give one on each line, as `jq -c '.[]'` makes of a list, "
            "or pass --format lines for plain text."
        )
    if not isinstance(fields.get(field), str):
        raise InputError(
            f"{place} has no text under {json.dumps(field)}. Correct it, or name another key with --field."
        )
    return fields
