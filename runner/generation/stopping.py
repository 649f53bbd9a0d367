"""Stop strings, which may span tokens."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, holding back any end of it that could still grow into a stop string."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self._hidden: list[range] = []  # where special tokens are spelt in the held text
        self.found = False

    def push(self, text: str, special: str | None = None) -> str:
        """The text that is now safe to show. Once `found`, that is all before the stop string.

        `special` spells a special token that follows the text. A stop string may name it, but it is never shown.
        """
        if not self._strings:
            return text
        text = self._held = self._held + text
        if special and self.names(special):
            self._hidden.append(range(len(text), len(text) + len(special)))
            text = self._held = text + special
        # The string that is complete first wins, so the result does not depend on where tokens end.
        matches = [(start + len(string), start) for string in self._strings if (start := text.find(string)) >= 0]
        if not matches:
            return self._release(min(_partial_start(text, string) for string in self._strings))
        shown = self._release(min(matches)[1])
        self.found, self._held, self._hidden = True, "", []
        return shown

    def names(self, special: str | None) -> bool:
        """Whether a stop string contains this special token."""
        return special is not None and any(special in string for string in self._strings)

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        shown, self._held = self._held[:count], self._held[count:]
        if self._hidden:
            shown = "".join(each for at, each in enumerate(shown) if not any(at in span for span in self._hidden))
            self._hidden = [range(span.start - count, span.stop - count) for span in self._hidden if span.stop > count]
        return shown


def _partial_start(text: str, string: str) -> int:
    """Where the longest end of `text` that `string` begins with starts; the text's length if there is none."""
    start = text.find(string[0], max(0, len(text) - len(string) + 1))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return start if start >= 0 else len(text)
