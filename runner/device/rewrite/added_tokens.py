"""Moves the added tokens that the C++ tokenizer would misread into the vocabulary, and finds them with rules instead.

A moved token is first replaced by a code between two FENCEs, so that no later rule touches it. At the end the code
becomes the token's name, the text is split at the fences, and the name is found whole in the vocabulary. START and
RESUME stand where the text begins and where it goes on after a token: that is where prefixes go.
"""

from collections.abc import Iterator

from runner.device.rewrite.rules import WHITESPACE, Stage, escape, marker, replace, replace_pattern, split

FENCE, START, RESUME, HIDDEN = map(marker, range(4))
_FIRST_CODE = 0x100000
_NUL_BYTE = "<0x00>"
_FLAGS_OFF = dict.fromkeys(("lstrip", "rstrip", "normalized"), False)


class MovedTokens:
    """Edits `spec`'s added tokens and model when made; the methods give the stages that go with that."""

    def __init__(self, spec: Stage, misread: list[Stage], named: list[str], normalizers: list[Stage]) -> None:
        """`named` are the BOS and the EOS, whose ids the C++ tokenizer learns only from added tokens."""
        self._model, self._normalizers = spec["model"], normalizers
        self.renamed: dict[str, str] = {}
        self.tokens = [token for token in misread if token["content"] not in named]
        if misread:  # all of them, because `tokenizers` numbers those outside the vocabulary by their order
            self._model["vocab"].update({token["content"]: token["id"] for token in spec["added_tokens"]})
        moved = {token["id"] for token in self.tokens}
        staying = [token for name in dict.fromkeys(named) for token in misread if token["content"] == name]
        self._as_unknown = staying.pop(0) if staying and self._unknown_is_free() else None
        edits = {token["id"]: self._spelt_as_matched(token) for token in staying}
        if self._as_unknown:
            edits[self._as_unknown["id"]] = self._route_through_unknown(self._as_unknown)
        spec["added_tokens"] = [edits.get(t["id"], t) for t in spec["added_tokens"] if t["id"] not in moved]
        self.tokens.sort(key=lambda token: -len(token["content"]))
        if self.tokens:
            self._model["ignore_merges"] = True  # as the C++ tokenizer always behaves

    def find(self, normalized: bool, resume: bool) -> Iterator[Stage]:
        """Rules for the tokens that are sought in the raw text, or else in the normalized text."""
        for index, token in enumerate(self.tokens):
            if bool(token.get("normalized")) == normalized:
                left, right = (f"[{WHITESPACE}]*" if token.get(flag) else "" for flag in ("lstrip", "rstrip"))
                pattern = left + escape(self._matched_text(token)) + right
                yield replace_pattern(pattern, _code(index) + (RESUME if resume else ""))

    def spell(self) -> Iterator[Stage]:
        """The last normalizers: from codes to the keys of the vocabulary."""
        if self._as_unknown:
            yield replace("\0", FENCE + _NUL_BYTE + HIDDEN + FENCE)
        for index, token in enumerate(self.tokens):
            yield replace(_code(index), FENCE + ("\0" if token is self._as_unknown else token["content"]) + FENCE)

    def pre_tokenizers(self) -> list[Stage]:
        return [split({"String": FENCE}, "Removed")] if self.tokens else []

    def decoders(self) -> list[Stage]:
        spellings = self.renamed | ({_NUL_BYTE: _NUL_BYTE + HIDDEN} if self._as_unknown else {})
        return [replace(new, old) for old, new in spellings.items()]

    def _unknown_is_free(self) -> bool:
        vocab = self._model["vocab"]
        has_bytes = all(f"<0x{byte:02X}>" in vocab for byte in range(256))
        return bool(self._model.get("byte_fallback")) and has_bytes and "\0" not in vocab

    def _route_through_unknown(self, token: Stage) -> Stage:
        """One token can be both found by rules and stay an added token, under a name that no text has.

        It becomes the unknown token, which byte fallback never needs, and NUL becomes the one unknown character.
        """
        self._rename(_NUL_BYTE, _NUL_BYTE + HIDDEN)
        self._model |= {"unk_token": token["content"] + HIDDEN, "fuse_unk": False}
        self.tokens.append(token)
        return self._respell(token, self._model["unk_token"])

    def _spelt_as_matched(self, token: Stage) -> Stage:
        """The nearest that a literal match comes: a normalized token takes the space before it."""
        takes_space = self._matched_text(token) != token["content"]
        return self._respell(token, f" {token['content']}") if takes_space else token

    def _respell(self, token: Stage, name: str) -> Stage:
        self._rename(token["content"], name)
        self.renamed[token["content"]] = name
        return token | _FLAGS_OFF | {"content": name}

    def _rename(self, old: str, new: str) -> None:
        self._model["vocab"][new] = self._model["vocab"].pop(old)

    def _matched_text(self, token: Stage) -> str:
        return matched_text(token, self._normalizers)


def matched_text(token: Stage, normalizers: list[Stage]) -> str:
    """A token marked `normalized` is itself normalized before it is sought."""
    text = token["content"]
    for stage in normalizers if token.get("normalized") else ():
        if stage["type"] == "Prepend":
            text = stage["prepend"] + text
        elif stage["type"] == "Replace" and "String" in stage["pattern"]:
            text = text.replace(stage["pattern"]["String"], stage["content"])
    return text


def is_misread(token: Stage, normalizers: list[Stage], space: str | None) -> bool:
    """Whether a literal match is wrong for this token, or merges need it. `space` is what spaces turn into."""
    prefixed = any(stage["type"] == "Prepend" for stage in normalizers)
    return bool(
        token.get("lstrip")
        or token.get("rstrip")
        or (token.get("normalized") and (prefixed or matched_text(token, normalizers) != token["content"]))
        or (space and space in token["content"])
    )


def _code(index: int) -> str:
    return FENCE + chr(_FIRST_CODE + index) + FENCE
