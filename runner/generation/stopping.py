"""Stop strings, which may span tokens."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, holding back any end of it that could still grow into a stop string."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self.found = False

    def push(self, text: str) -> str:
        """The text that is now safe to show. Once `found`, that is all before the stop string."""
        if not self._strings:
            return text
        text = self._held + text
        # The string that is complete first wins, so the result does not depend on where tokens end.
        matches = [(start + len(string), start) for string in self._strings if (start := text.find(string)) >= 0]
        if matches:
            self.found, self._held = True, ""
            return text[: min(matches)[1]]
        safe = min(_partial_start(text, string) for string in self._strings)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, string: str) -> int:
    """Where the longest end of `text` that `string` begins with starts; the text's length if there is none."""
    start = text.find(string[0], max(0, len(text) - len(string) + 1))
    while start >= 0 and not string.startswith(text[start:]):
        start = text.find(string[0], start + 1)
    return start if start >= 0 else len(text)
