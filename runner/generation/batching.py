"""Which tokens go into the next step. Replies under way come first, and prompts share what is left."""

from collections.abc import Sequence
from typing import NamedTuple

from runner.generation.task import Task

# Prompt tokens in a step that a reply waits for. Fewer would read the weights too often, and more would stall it.
SMALL_CHUNK = 32
_PATIENCE = 4  # steps in which shorter prompts may pass the oldest
_SHORTEST_TURN = 0.25  # seconds that the other tasks get between two tiles


class Part(NamedTuple):
    """A task's next `size` tokens, then those that it guesses."""

    task: Task
    size: int
    guess: list[int]


class Batcher:
    def __init__(self, chunk: int) -> None:
        self._chunk = chunk
        self._prompt_rows = chunk  # in a step that no reply waits for
        self._passed = 0  # how many steps in a row the oldest prompt has been left out of
        self._tiles = 0  # encoded so far; the tasks that wait for one take turns
        self._owed = 0.0  # seconds of steps that come before the next tile

    def choose_encoding(self, waiting: Sequence[Task], others: bool) -> Task | None:
        """Of the tasks that wait for a tile, the one whose tile is encoded now. None if a step of `others` is due."""
        if others and self._owed > 0:
            return None
        self._tiles += 1
        return waiting[self._tiles % len(waiting)]

    def spent(self, seconds: float, on_tile: bool) -> None:
        """A tile cannot share a step, and takes as long as a hundred. So tiles and steps get half of the time each."""
        self._owed = max(seconds, _SHORTEST_TURN) if on_tile else self._owed - seconds

    def plan(self, tasks: Sequence[Task]) -> list[Part]:
        """`tasks` are in order of arrival, and no more than fit in a step."""
        replies: list[Task] = []
        prompts: list[Task] = []
        for task in tasks:
            (replies if task.pending == 1 else prompts).append(task)
        parts, room = [], self._chunk - len(replies)
        if prompts:
            parts = self._plan_prompts(prompts, min(room, SMALL_CHUNK if replies else self._prompt_rows))
            room -= sum(part.size for part in parts)
        for task in replies:
            parts.append(Part(task, 1, task.guess(room, len(replies) + len(prompts))))
            room -= len(parts[-1].guess)
        return parts

    def interrupted(self) -> None:
        """That step's work is lost. Chunks start small again and double, so many arrivals cannot starve a prompt."""
        self._prompt_rows = SMALL_CHUNK

    def _plan_prompts(self, prompts: list[Task], room: int) -> list[Part]:
        """The shortest first. A prompt that would be cut has the step to itself, and so delays no first token."""
        oldest, parts = prompts[0], list[Part]()
        overdue = oldest if self._passed >= _PATIENCE else None
        for task in sorted(prompts, key=lambda task: 0 if task is overdue else task.pending):
            if room == 0 or (parts and task.readable > room):
                break
            parts.append(Part(task, min(task.readable, room), []))
            room -= parts[-1].size
        self._passed = 0 if any(part.task is oldest for part in parts) else self._passed + 1
        self._prompt_rows = min(2 * self._prompt_rows, self._chunk)
        return parts
