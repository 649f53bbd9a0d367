"""Progress bars for downloads and exports, on a terminal only."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runner.sources import Progress


class _Bars:
    """One bar at a time on stderr; each is wiped when the next step starts."""

    def __init__(self) -> None:
        self._label: str | None = None
        self._bar: Any = None

    def __call__(self, label: str, done: int, total: int) -> None:
        if label != self._label:
            from tqdm import tqdm

            self.close()
            sizes = " {n_fmt}B/{total_fmt}B" if label.startswith("Downloading") else ""
            layout = "{l_bar}{bar}|" + sizes + " [{elapsed}<{remaining}]"
            self._label = label
            self._bar = tqdm(desc=label, total=total, unit_scale=True, bar_format=layout, leave=False, file=sys.stderr)
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def terminal_progress() -> Iterator[Progress | None]:
    """A `progress` argument that draws bars, or None when stderr is not a terminal."""
    bars = _Bars()
    try:
        yield bars if sys.stderr.isatty() else None
    finally:
        bars.close()
