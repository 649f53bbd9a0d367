"""Reading several streams in one thread, so that the scheduler can batch them."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def interleave(streams: Iterable[Iterator[Item]], width: int) -> Iterator[tuple[int, Item]]:
    """Each item with the index of its stream. `width` streams are open at once, and they take turns."""
    unopened = enumerate(streams)
    opened = deque(islice(unopened, width))
    try:
        while opened:
            index, stream = opened[0]
            try:
                item = next(stream)
            except StopIteration:
                opened.popleft()
                opened.extend(islice(unopened, 1))
            else:
                opened.rotate(-1)
                yield index, item
    finally:
        for _, stream in opened:
            if hasattr(stream, "close"):
                stream.close()


def read_streams(streams: Iterable[Iterator[Item]], width: int) -> list[list[Item]]:
    """Every stream's items, in the order of the streams. None may be empty."""
    items: dict[int, list[Item]] = {}
    for index, item in interleave(streams, width):
        items.setdefault(index, []).append(item)
    return [items[index] for index in range(len(items))]
