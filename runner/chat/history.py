"""Drops the oldest whole turns of a conversation that has outgrown the context."""

import bisect
from collections.abc import Callable

from runner.chat.messages import Message


def drop_oldest_turns(
    messages: list[Message], fits: Callable[[list[Message]], bool], count_tokens: Callable[[Message], int], step: int
) -> tuple[list[Message], int]:
    """The messages to keep, and how many turns went. A turn runs from one user message to the next.

    System messages and the last turn always stay, so the result may still not fit. Short turns go in groups of at most
    `step` tokens, counted from the start of the chat. The cut then stays in one place for several turns, and they reuse
    the cache; dropping the least that fits would move it, and read the whole prompt again, on every turn.
    """
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    cuts, grouped = [0], 0
    for turn in range(len(starts) - 1):
        tokens = sum(map(count_tokens, messages[starts[turn] : starts[turn + 1]]))
        if grouped and grouped + tokens > step:
            cuts.append(turn)
            grouped = 0
        grouped += tokens
    cuts.append(max(0, len(starts) - 1))

    def without(turns: int) -> list[Message]:
        start = starts[turns] if turns else 0
        return [message for message in messages[:start] if message["role"] == "system"] + messages[start:]

    dropped = cuts[bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda turns: fits(without(turns)))]
    return without(dropped), dropped
