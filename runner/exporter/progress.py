"""How an export says how far it is."""

from collections.abc import Callable

ReportProgress = Callable[[int, int], None]  # the parameters that have been written, and their total


def counter(progress: ReportProgress | None, total: int) -> Callable[[int], None]:
    """A function to call with the size of each matrix that has been written."""
    done = 0

    def advance(parameters: int) -> None:
        nonlocal done
        done += parameters
        if progress:
            progress(done, total)

    return advance
