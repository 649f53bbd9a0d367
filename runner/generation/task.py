"""What the scheduler runs: a sequence that wants logits, and makes something of them for its reader."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from runner.sequences import State

if TYPE_CHECKING:
    from runner.images.tiles import Tile

Output = TypeVar("Output")
PlacedTiles = Sequence[tuple[int, "Tile"]]  # each with its position in the prompt, in order


class NotFinite(Exception):
    """The model gave logits that are NaN or infinite."""


def best_token(logits: np.ndarray) -> int:
    """The index of the highest of one token's logits. argmax stops at the first NaN, so this checks them all."""
    index = int(logits.argmax())
    if not math.isfinite(logits.item(index)):
        raise NotFinite
    return index


class Task(ABC, Generic[Output]):
    """The state may be lost at any time, to make room. It is then computed again from `ids`, with the same result."""

    ahead = 16  # it pauses while its reader has this many outputs yet to take

    def __init__(self, ids: list[int], wanted: int, reuse: bool, tiles: PlacedTiles = ()) -> None:
        self.ids, self.tiles = ids, tiles
        for position, tile in tiles:
            ids[position : position + tile.length] = [tile.id] * tile.length
        self.wanted = wanted  # the index in `ids` of the next token whose logits are needed
        self.reuse = reuse  # it may start from another sequence's state
        self.outputs: deque[Output] = deque()
        self.done = False
        self.error: BaseException | None = None  # for the reader, after the outputs
        # The rest is kept by the scheduler.
        self.state: State | None = None
        self.answered = False  # it has had its first logits
        self.reused = 0  # the tokens that it did not have to compute for those
        self.seconds = 0.0  # of the steps that it has run in

    @property
    def held(self) -> int:
        return len(self.state.tokens) if self.state else 0

    @property
    def pending(self) -> int:
        """The tokens that the model has yet to read."""
        return len(self.ids) - (len(self.state.tokens) if self.state else 0)

    @property
    def readable(self) -> int:
        """As many of those as come before a tile that has yet to be encoded."""
        unencoded = self.tiles and self.next_to_encode()
        return max(unencoded[0] - self.held, 0) if unencoded else self.pending

    def next_to_encode(self) -> tuple[int, "Tile"] | None:
        """A tile that the state holds already needs no embeddings."""
        held = self.held
        return next(
            ((at, tile) for at, tile in self.tiles if at + tile.length > held and tile.embeddings is None), None
        )

    def embeddings(self) -> list[tuple[int, np.ndarray]]:
        return [(position, tile.embeddings) for position, tile in self.tiles if tile.embeddings is not None]

    @abstractmethod
    def take(self, logits: np.ndarray, guess: list[int]) -> None:
        """Use the rows from `wanted` on, and move that forward. The last rows are those after each guessed token."""

    def guess(self, limit: int, replies: int) -> list[int]:
        """Tokens that are likely to follow `ids`, to be checked in a step that so many replies share."""
        return []

    def poll(self) -> None:
        """Called before each step, so that it can give up."""

    def fail(self, error: BaseException) -> None:
        self.error, self.done = error, True


class Reading(Task[np.ndarray]):
    """Gives the logits of given tokens, in blocks."""

    ahead = 1

    def take(self, logits: np.ndarray, guess: list[int]) -> None:
        for row in logits:
            best_token(row)
        self.outputs.append(logits.copy())
        self.wanted += len(logits)
        self.done = self.wanted == len(self.ids)
