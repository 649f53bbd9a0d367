"""Reads parsed JSON with its types checked, so that an error can name the place: `decoder.decoders[2].start`."""

import json
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from tokenizer.errors import TokenizerError

MAX_NESTING = 32

_Stage = TypeVar("_Stage")
_REQUIRED: Any = object()
_KINDS = {
    str: "a string",
    int: "a whole number that is not negative",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def _parse_float(text: str) -> float:
    """As the reference reads a number: its digits, scaled by a power of ten.

    That rounds twice, and a quarter of T5's scores come out one bit off, which decides ties between tokens.
    """
    mantissa, _, exponent = text.lower().partition("e")
    whole, _, fraction = mantissa.partition(".")
    digits, power = int(whole + fraction), int(exponent or 0) - len(fraction)
    if abs(digits) >= 2**64 or abs(power) > 308:  # no program writes these
        return float(text)
    return digits * float(f"1e{power}") if power >= 0 else digits / float(f"1e{-power}")


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data, parse_float=_parse_float)
    except json.JSONDecodeError as error:
        raise TokenizerError(
            f"the JSON is cut short or damaged at line {error.lineno}, column {error.colno} "
            f"({error.msg.removesuffix(' at').removesuffix(' starting')}). Get the file again."
        ) from None
    except UnicodeDecodeError as error:
        raise TokenizerError(f"the JSON is cut short or damaged at byte {error.start}. Get the file again.") from None
    except (RecursionError, ValueError):
        raise TokenizerError("the JSON is nested too deeply, or has a number that is too long.") from None


def checked(value: Any, kind: type, place: str) -> Any:
    """`value`, if it is of that kind."""
    if type(value) is not kind and (kind, type(value)) != (float, int) or kind is int and value < 0:
        raise TokenizerError(f"{place} should be {_KINDS[kind]}, not {reprlib.repr(value)}.")
    if kind is str and not value.isascii():
        check_unicode(value, place)
    return value


def check_unicode(text: str, what: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TokenizerError(
            f"{what} is not valid Unicode: character {error.start} is half a surrogate pair, or a byte that is not "
            "UTF-8."
        ) from None


class Fields:
    """A JSON object and its place in the file."""

    def __init__(self, values: Any, place: str = "", depth: int = 0) -> None:
        self.values: dict[str, Any] = checked(values, dict, place or "the file")
        self.place = place
        self._depth = depth
        if depth > MAX_NESTING:
            raise TokenizerError(f"{place} is nested more than {MAX_NESTING} deep.")

    def at(self, key: str) -> str:
        """A place that ends in a colon is a file's name."""
        return f"{self.place}{' ' if self.place.endswith(':') else '.'}{key}" if self.place else key

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A field's value. Null counts as absent."""
        if self.has(key):
            return checked(self.values[key], kind, self.at(key))
        if default is _REQUIRED:
            raise TokenizerError(f"{self.at(key)} is missing.")
        return default

    def character(self, key: str) -> str:
        value = self.get(key, str)
        if len(value) != 1:
            raise TokenizerError(f"{self.at(key)} should be one character, not {reprlib.repr(value)}.")
        return value

    def choice(self, key: str, choices: Collection[str], default: Any = _REQUIRED) -> str:
        value = self.get(key, str, default)
        if value not in choices:
            raise TokenizerError(f"{self.at(key)} is {reprlib.repr(value)}, which is not one of {', '.join(choices)}.")
        return value

    def child(self, key: str) -> "Fields":
        return Fields(self.get(key, dict), self.at(key), self._depth + 1)

    def children(self, key: str, default: Any = _REQUIRED) -> Iterator["Fields"]:
        for index, item in enumerate(self.get(key, list, default)):
            yield Fields(item, f"{self.at(key)}[{index}]", self._depth + 1)

    def kind(self, known: Collection[str], untyped: Mapping[str, str]) -> str:
        """A stage's type. Old files give none: `untyped` maps a telltale field to the type that has it."""
        implied = next((name for key, name in untyped.items() if key in self.values), _REQUIRED)
        return self.choice("type", known, implied)

    def stages(
        self,
        key: str,
        members: str,
        builders: Mapping[str, Callable[["Fields"], list[_Stage]]],
        untyped: Mapping[str, str],
    ) -> list[_Stage]:
        """Build the stage at `key` as a flat list of steps. A Sequence lists its stages under `members`."""

        def build(stage: Fields) -> list[_Stage]:
            kind = stage.kind([*builders, "Sequence"], {**untyped, members: "Sequence"})
            if kind == "Sequence":
                return [step for member in stage.children(members) for step in build(member)]
            return builders[kind](stage)

        return build(self.child(key)) if self.has(key) else []
