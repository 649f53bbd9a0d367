"""Who has a state: gives each task the best start that exists, and keeps all the states within a budget."""

from collections.abc import Sequence

from runner.generation.odds import LONGEST_GUESS
from runner.generation.prefixes import PrefixCache
from runner.generation.task import Task
from runner.sequences import Feed, Stepper, common_length
from runner.sequences.saved import SavedPrompts

_IDLE_SHARE = 0.25  # of the budget may go to sequences that have finished
_WORTH_WAITING = 64  # tokens that another prompt is about to compute


class StateMemory:
    def __init__(self, stepper: Stepper, budget: int, saved: SavedPrompts | None) -> None:
        self._stepper, self._budget, self._saved = stepper, budget, saved
        self._cache = PrefixCache()

    def admit(self, ready: Sequence[Task]) -> list[Task]:
        """The oldest tasks that fit together even if they share nothing. So a later one never displaces an earlier."""
        admitted, total = list[Task](), 0
        for task in ready:
            total += self._stepper.sequence_bytes(len(task.ids) + LONGEST_GUESS)
            if admitted and total > self._budget:
                break
            admitted.append(task)
        return admitted

    def start(self, task: Task, admitted: Sequence[Task], tasks: Sequence[Task]) -> bool:
        """See that the task has a state to go on from. False if it had better wait for another's prompt."""
        if task.state and (task.state.tokens or not task.reuse):
            if len(task.state.tokens) > task.wanted:  # guesses that were wrong
                task.state.truncate(task.wanted)
            return True
        task.state, start = None, task.ids[: task.wanted]
        if task.reuse:
            if self._stepper.many and any(_will_give(other, start) for other in admitted):
                return False
            task.state = self._cache.fork_longest(start, [other.state for other in tasks if other.state])
            task.state = (self._saved and self._saved.load(start, beyond=task.held)) or task.state
        task.state = task.state or self._stepper.new_state()
        others = (other.ids for other in tasks if other is not task)
        task.state.plan_snapshots(self._cache.return_points(task.ids, task.held, others))
        if not task.answered:
            task.reused = task.held
        return True

    def make_room(self, feeds: Sequence[Feed], admitted: Sequence[Task], tasks: Sequence[Task]) -> None:
        """Finished sequences go first, then the states of tasks that are paused or waiting, the youngest first."""
        growth = 0
        for feed in feeds:
            growth += feed.state.bytes_to_add(len(feed.tokens))
        while growth and self._stepper.used_bytes() + growth > self._budget:
            if self._cache:
                self._cache.drop_oldest()
            elif idle := [task for task in tasks if task.state and task not in admitted]:
                idle[-1].state = None
            else:
                return

    def keep_prompt(self, task: Task) -> None:
        """Called when a prompt has been read: a window could not come back here from the end of a long reply."""
        if task.state and self._stepper.many:
            self._cache.add(task.state.fork())
            if self._saved:
                self._saved.save(task.state.fork())

    def retire(self, task: Task, others: Sequence[Task]) -> None:
        """The latest sequence stays however large it is, for the next turn of its chat."""
        if task.state and task.state.tokens:
            self._cache.add(task.state)
        task.state = None
        allowed = _IDLE_SHARE * self._budget + sum(self._stepper.sequence_bytes(other.held) for other in others)
        while len(self._cache) > 1 and self._stepper.used_bytes() > allowed:
            self._cache.drop_oldest()

    def forget(self) -> None:
        """Drop all that is cached."""
        self._cache.clear()
        self._stepper.forget()

    def close(self) -> None:
        self._cache.clear()
        if self._saved:
            self._saved.finish()


def _will_give(other: Task, ids: list[int]) -> bool:
    if other.state is None or other.pending < _WORTH_WAITING:
        return False
    return common_length(other.ids, ids) - other.held >= _WORTH_WAITING
