"""The states of sequences that have finished, kept for a later prompt that starts the same way."""

from collections.abc import Iterable

from runner.sequences import State, common_length

_MAX_STATES = 64  # every new prompt is compared with each


class PrefixCache:
    def __init__(self) -> None:
        self._states: list[State] = []  # the least recently used first

    def __len__(self) -> int:
        return len(self._states)

    def add(self, state: State) -> None:
        """A state that can serve every prompt that another could takes that one's place."""
        better = next((other for other in self._states if _covers(other, state)), state)
        self._states = [other for other in self._states if other.tokens and not _covers(better, other)]
        self._states = [*self._states[1 - _MAX_STATES :], better]

    def fork_longest(self, ids: list[int], running: Iterable[State]) -> State | None:
        """A new state with as much of `ids` as any cached or running one can give."""
        found = [(_usable(state, ids), state) for state in (*reversed(self._states), *running)]
        length, best = max(found, key=lambda pair: pair[0], default=(0, None))
        if best is None or length == 0:
            return None
        # A few tokens in common, such as a template's first line, are no sign that the rest is still wanted.
        if best in self._states and 2 * length >= len(best.tokens):
            self._states.append(self._states.pop(self._states.index(best)))
        state = best.fork()
        state.truncate(length)
        return state

    def drop_oldest(self) -> None:
        del self._states[0]

    def clear(self) -> None:
        self._states = []


def _usable(state: State, ids: list[int]) -> int:
    length = common_length(state.tokens, ids)
    return length if state.can_keep(length) else 0


def _covers(state: State, other: State) -> bool:
    return state.tokens[: len(other.tokens)] == other.tokens and state.can_keep(len(other.tokens))
