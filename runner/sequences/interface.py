"""What the scheduler asks of a loaded model. Only one thread at a time may use a stepper and its states."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from runner.program.format import EMBEDDING_METHOD
from runner.runtime import Runtime


class State(Protocol):
    """What the model remembers of one sequence."""

    tokens: list[int]  # those that it holds. Only the state and its stepper change them

    def nearest(self, length: int) -> int:
        """The longest prefix, of up to `length` tokens, that it can be truncated to.

        A sliding window drops old keys, and a recurrent layer can only return to a snapshot.
        """

    def truncate(self, length: int) -> None:
        """Keep the first `nearest(length)` tokens."""

    def plan_snapshots(self, lengths: Sequence[int]) -> None:
        """Have recurrent layers keep a copy of their state at each of these lengths, to return to later."""

    def fork(self) -> Self:
        """Another state with the same tokens. Where the model has room for only one, this one is left empty."""

    def bytes_to_add(self, count: int) -> int:
        """The memory that so many more tokens would take."""


class Feed(NamedTuple):
    """One sequence's part of a step."""

    state: State
    tokens: list[int]
    logits: int  # how many of the last tokens get logits
    # The tiles of pictures: each one's position in the sequence, and its [rows, width]. Their ids are negative.
    embeddings: Sequence[tuple[int, np.ndarray]] = ()


class Stepper(Protocol):
    """A state's memory is free again as soon as nothing refers to it."""

    multi_sequence: bool  # it holds any number of sequences, and a step may feed several
    chunk: int  # the most tokens in a step
    longest_context: int
    can_speculate: bool  # a wrong guess can be truncated away, and checking one changes no logit

    @property
    def runtime(self) -> Runtime: ...

    @property
    def kv(self) -> str | None:
        """The type of the keys and values. None: whatever the file says."""

    def new_state(self) -> State: ...

    def step(self, feeds: Sequence[Feed], interruptible: bool = False) -> np.ndarray | None:
        """Add each feed's tokens to its state, and return the logits that were asked for, in order.

        They are float32 [rows, vocabulary], valid until the next step. None if it was interrupted: nothing was added.
        """

    def encode_tile(self, pixels: np.ndarray, interruptible: bool = False) -> np.ndarray | None:
        """For a model that takes pictures: a tile's embeddings [rows, width]. None if it was interrupted."""

    def interrupt(self) -> None:
        """From any thread: cut short the interruptible call that is running, or else the next one."""

    def reset(self) -> None:
        """Clear the file's own cache, after a call that may have left NaN there."""

    def sequence_bytes(self, tokens: int) -> int:
        """The most memory that one sequence takes on its way to so many tokens. 0 where the file plans it."""

    def used_bytes(self) -> int:
        """The memory of all states, with what they share counted once."""


def embed(runtime: Runtime, feeds: Sequence[Feed], token_type: str = "int64") -> np.ndarray:
    """The decoder's input for these feeds, [1, tokens, width]."""
    tokens = [max(token, 0) for feed in feeds for token in feed.tokens]
    inputs, row = runtime.run(EMBEDDING_METHOD, [np.array([tokens], token_type)])[0].copy(), 0
    for feed in feeds:
        start, count = len(feed.state.tokens), len(feed.tokens)
        for position, rows in feed.embeddings:
            first, end = max(position, start), min(position + len(rows), start + count)
            if first < end:
                inputs[0, row + first - start : row + end - start] = rows[first - position : end - position]
        row += count
    return inputs


def common_length(first: list[int], second: list[int]) -> int:
    """How many tokens both start with. Comparing slices keeps the loop over tokens out of Python."""
    shorter = min(len(first), len(second))
    return bisect_left(range(shorter), True, key=lambda index: first[: index + 1] != second[: index + 1])
