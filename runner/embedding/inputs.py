"""The texts of a file, one on each line: as they are, or in JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple, TextIO

from runner.errors import InputError
from runner.files import is_text, read_lines

MAX_LINE_CHARACTERS = 16 << 20
FORMATS = ("lines", "jsonl")
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".txt": "lines"}


class TextLine(NamedTuple):
    number: int  # in the file, from 1
    text: str
    fields: dict[str, Any]  # all that the line holds, the text included


def read_texts(file: TextIO, name: str, kind: str | None, field: str) -> Iterator[TextLine]:
    """Blank lines are passed over. With no `kind`, the name's suffix decides it, or else the first line."""
    kind = kind or _SUFFIXES.get(PurePath(name).suffix.lower())
    for number, line in read_lines(file, MAX_LINE_CHARACTERS):
        place = f"{name}, line {number:,},"
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"{place} has more than {MAX_LINE_CHARACTERS:,} characters, which is the limit. Split it.")
        if not is_text(line):
            raise InputError(f"{place} is not UTF-8 text. Convert it to UTF-8.")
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
