"""What every format is read into, and what the cache keeps."""

from array import array
from typing import Any, NamedTuple

Tables = dict[str, array]


class Definition(NamedTuple):
    """`settings` has the shape of a tokenizer.json whose large lists have moved into `tables`, as flat arrays.

    Its `added_tokens` are rows of `AddedToken`. It may also give `bos_id`, `eos_id` and `parse_special_tokens`.
    """

    settings: dict[str, Any]
    tables: Tables
