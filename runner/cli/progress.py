"""Progress on stderr: bars for downloads and exports, and a count of the lines of a job."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from runner.cli.output import notify
from runner.sources import Progress

_REPORT_SECONDS = 10  # between lines of progress, where there is no terminal for a bar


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


@contextmanager
def line_progress(total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Gives a function to call with each further count of lines, and perhaps a remark for the bar."""
    reported, bar = time.monotonic(), None
    if sys.stderr.isatty():
        from tqdm import tqdm

        bar = tqdm(total=total, initial=done, unit="line", leave=False, file=sys.stderr)

    def advance(count: int, remark: str = "") -> None:
        nonlocal done, reported
        done += count
        if bar is not None:
            bar.set_postfix_str(remark, refresh=False)
            bar.update(count)
        elif time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            notify(f"{done:,}{f' of {total:,}' if total else ''} lines are done.")

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
