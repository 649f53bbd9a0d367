"""Rewrites a pattern of Oniguruma, the reference's engine, for `regex` (version 1 syntax)."""

import re
from collections.abc import Mapping

import regex

from tokenizer import case_folding, unicode
from tokenizer.errors import TokenizerError

_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}"
_LATIN_1_WORD = "²³¹¼½¾"  # word characters too, but only outside brackets
_GRAPH = r"[^\s\p{Cc}\p{Cn}\p{Cs}]"
_POSIX = {
    "alnum": r"\p{Alphabetic}\p{Nd}",
    "alpha": r"\p{Alphabetic}",
    "ascii": r"\x00-\x7f",
    "blank": r"\t\p{Zs}",
    "cntrl": r"\p{Cc}",
    "digit": r"\p{Nd}",
    "graph": _GRAPH,
    "lower": r"\p{Lowercase}",
    "print": _GRAPH + r"\p{Zs}",
    "punct": r"\p{P}",
    "space": r"\s",
    "upper": r"\p{Uppercase}",
    "word": _WORD,
    "xdigit": "0-9A-Fa-f",
}
_SHORTHANDS = {"d": "digit", "h": "xdigit", "s": "space", "w": "word"}
_CONTROLS = dict(zip("tnrfvaeb", "\t\n\r\f\v\a\x1b\b", strict=True))
_ESCAPES = {
    "A": r"\A",
    "z": r"\Z",
    "Z": r"(?=\n?\Z)",
    "G": r"\G",
    "K": r"\K",
    "X": r"\X",
    "R": r"(?>\r\n|[\n-\r\x85\u2028\u2029])",
    "N": r"[^\n]",
    "O": "(?s:.)",
}
_ANCHORS = {"^": r"(?:\A|(?<=\n)(?!\Z))", "$": r"(?=\n|\Z)"}
_MAX_UNROLLED = 100_000  # `regex` writes a repeat out, so nested counts multiply


def translate(source: str, disputed: Mapping[str, str]) -> str:
    """`disputed` maps a stand-in to characters that every Unicode class must treat like it."""
    return _Translator(source, disputed).translate()


class _Translator:
    def __init__(self, source: str, disputed: Mapping[str, str]) -> None:
        self._source = source
        self._disputed = disputed
        self._position = 0
        self._size = 0  # atoms so far, with repeats written out
        self._captures = bool(re.search(r"\\[1-9kg]", source))  # groups cost time unless something refers to them

    def translate(self) -> str:
        result = self._alternatives("")
        if self._position < len(self._source):
            raise self._error("an unmatched )")
        return result

    def _error(self, what: str) -> TokenizerError:
        return TokenizerError(f"{what} at character {self._position}")

    def _take(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern, re.DOTALL).match(self._source, self._position)
        if match:
            self._position = match.end()
        return match

    def _skip(self, text: str) -> bool:
        found = self._source.startswith(text, self._position)
        self._position += found * len(text)
        return found

    def _peek(self) -> str:
        return self._source[self._position : self._position + 1]

    def _next(self) -> str:
        if not (character := self._peek()):
            raise self._error("an early end")
        self._position += 1
        return character

    def _skip_comments(self, flags: str) -> None:
        while self._skip("(?#"):
            self._take(r"(?:\\.|[^)])*\)")
        if "x" in flags and self._take(r"[ \t\n\r\f]+|#[^\n]*"):
            self._skip_comments(flags)

    def _alternatives(self, flags: str) -> str:
        parts = []
        self._skip_comments(flags)
        while self._peek() not in ("", ")"):
            parts.append("|" if self._skip("|") else self._repeated(flags))
            self._skip_comments(flags)
        return "".join(parts)

    def _repeated(self, flags: str) -> str:
        before = self._size
        self._size += 1
        result, repeats = self._atom(flags), 0
        self._skip_comments(flags)
        while quantifier := self._quantifier():
            spelling, least = quantifier
            result = (f"(?:{result})" if repeats else result) + spelling
            repeats += 1
            self._size += (self._size - before) * max(least - 1, 0)
            if self._size > _MAX_UNROLLED:
                raise self._error("too large a repeat")
            self._skip_comments(flags)
        return result

    def _quantifier(self) -> tuple[str, int] | None:
        """A quantifier and its least count. After braces, + repeats again; and so does ? after {n}."""
        if self._peek() in ("?", "*", "+"):
            return self._next() + (self._next() if self._peek() in ("?", "+") else ""), 1
        counts = self._peek() == "{" and self._take(r"\{(?=,?[0-9])([0-9]{0,9})(,?)([0-9]{0,9})\}")
        if not counts:
            return None
        least = int(counts[1] or 0)
        if counts[3] and least > int(counts[3]):
            return f"{{{counts[3]},{least}}}+", least
        return f"{{{least}{counts[2]}{counts[3]}}}" + "?" * bool(counts[2] and self._skip("?")), least

    def _atom(self, flags: str) -> str:
        if self._quantifier():
            raise self._error("nothing to repeat")
        character = self._next()
        if character == "(":
            return self._group(flags)
        if character == "[":
            return self._brackets(any_case="i" in flags)
        if character == ".":
            return "(?s:.)" if "m" in flags else "."
        if character == "\\":
            return self._escape(flags)
        return _ANCHORS.get(character) or self._literal(character, flags)

    def _literal(self, character: str, flags: str) -> str:
        if "i" not in flags:
            return _quote(character)
        for count in (2, 1):  # ffi and ss can each be one character
            end = self._position + count
            rest, repeated = self._source[self._position : end], self._source.startswith(("?", "*", "+", "{"), end)
            if rest.isalpha() and not repeated and (run := case_folding.any_case(character + rest)):
                self._position += len(rest)
                return run
        return case_folding.any_case(character) or _quote(character)

    def _group(self, flags: str) -> str:
        opening = "(" if self._captures else "(?:"
        if self._skip("?"):
            if special := self._take(r"[:=!>]|<[=!]"):
                opening = "(?" + special[0]
            elif name := self._take(r"[<'](\w+)[>']"):
                opening = f"(?P<{name[1]}>" if self._captures else opening
            elif options := self._take(r"([imx]*)(?:-([imx]*))?([:)])"):
                flags = "".join(set(flags + options[1]) - set(options[2] or ""))
                opening = "(?:"
                if options[3] == ")":  # holds to the end of the enclosing group, across any |
                    return f"{opening}{self._alternatives(flags)})"
            else:
                raise self._error("a kind of group that is not supported")
        body = self._alternatives(flags)
        if not self._skip(")"):
            raise self._error("an unclosed (")
        return f"{opening}{body})"

    def _escape(self, flags: str) -> str:
        if self._peek() in _ESCAPES:
            return _ESCAPES[self._next()]
        if self._peek() in ("b", "B"):
            word = f"[{self._settled(_WORD)}{_LATIN_1_WORD}]"
            inside, outside = ("!", "=") if self._next() == "b" else ("=", "!")
            return f"(?:(?<={word})(?{inside}{word})|(?<!{word})(?{outside}{word}))"
        if named := self._named_class(word_extras=_LATIN_1_WORD):
            return named
        if reference := self._take(r"([1-9])(?![0-9])|k[<'](\w+)[>']"):
            return rf"(?{'i' * ('i' in flags)}:\g<{reference[1] or reference[2]}>)"
        if call := self._take(r"g[<'](\w+)[>']"):
            return f"(?{call[1]})" if call[1].isdigit() else f"(?&{call[1]})"
        if self._peek() in ("k", "g", "y", "Y"):
            raise self._error("an escape that is not supported")
        return self._literal(self._escaped_character(), flags)

    def _escaped_character(self) -> str:
        if self._peek() not in "xu01234567cCM":
            character = self._next()
            return _CONTROLS.get(character, character)
        try:
            if code := self._take(r"x\{([0-9a-fA-F]{1,8})\}|u([0-9a-fA-F]{4})|x([0-7][0-9a-fA-F]|[0-9a-fA-F]\b)"):
                return chr(int(code[1] or code[2] or code[3], 16))
            if utf8 := self._take(r"x[c-fC-F][0-9a-fA-F](?:\\x[89abAB][0-9a-fA-F])+"):
                return bytes.fromhex(utf8[0][1:].replace(r"\x", "")).decode()
        except (ValueError, OverflowError):
            raise self._error("an invalid character code") from None
        if octal := self._take(r"[01]?[0-7]{1,2}"):
            return chr(int(octal[0], 8))
        if control := self._take(r"(?:c|C-)([A-Za-z])"):
            return chr(ord(control[1]) & 0x1F)
        raise self._error("an escape that is not supported")

    def _named_class(self, word_extras: str = "") -> str | None:
        r"""What follows the backslash in \d, \W, \p{Han} and the like, as a set."""
        if self._peek().lower() in _SHORTHANDS:
            letter = self._next()
            name, negated = _SHORTHANDS[letter.lower()], letter.isupper()
        elif named := self._take(r"([pP])\{(\^?)([\w -]+)\}"):
            name, negated = re.sub("[ _-]", "", named[3]).lower(), (named[1] == "P") != bool(named[2])
        else:
            return None
        if name in ("extendedpictographic", "extpict"):  # later versions of Unicode have fewer
            return f"[{'^' * negated}{unicode.members('pictographic')}]"
        members = self._settled(_POSIX.get(name) or rf"\p{{{name}}}") + word_extras * (name == "word")
        return f"[{'^' * negated}{members}]"

    def _settled(self, members: str) -> str:
        for stand_in, characters in self._disputed.items():
            operator = "||" if regex.match(f"(?V1)[{members}]", stand_in) else "--"
            members = f"[[{members}]{operator}[{characters}]]"
        return members

    def _brackets(self, any_case: bool = False) -> str:
        negated = self._skip("^")
        operands = [self._range() if self._peek() == "]" else ""]
        while not self._skip("]"):
            if self._skip("&&"):
                operands.append("")
            else:
                operands[-1] += self._member()
        body = operands[0] if len(operands) == 1 else "&&".join(f"[{operand}]" for operand in operands)
        return case_folding.set_in_any_case(body, negated) if any_case else f"[{'^' * negated}{body}]"

    def _member(self) -> str:
        if self._skip("["):
            posix = self._take(rf":(\^?)({'|'.join(_POSIX)}):\]")
            if not posix:
                return self._brackets()
            members = r"\p{P}\p{S}" if posix[2] == "punct" else _POSIX[posix[2]]
            return f"[{posix[1]}{self._settled(members)}]"
        start = self._position
        if self._skip("\\") and (named := self._named_class()):
            return named
        self._position = start
        return self._range()

    def _range(self) -> str:
        first = self._set_character()
        if self._peek() == "-" and self._take(r"-(?!\]|&&)"):
            return f"{first}-{self._set_character()}"
        return first

    def _set_character(self) -> str:
        return _quote(self._escaped_character() if self._skip("\\") else self._next())


def _quote(character: str) -> str:
    return character if character.isalnum() else rf"\U{ord(character):08x}"
