"""The queue in front of the model: a few threads each run one job at a time, in the order of arrival.

The engine's scheduler joins their replies into one call of the model.
"""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from runner.api import ApiError, as_api_error
from runner.generation.interleaving import interleave

# From "is it cancelled?" to a stream for each choice. Its pieces are of a reply, or blocks of vectors.
Work = Callable[[Callable[[], bool]], Iterator[Iterator[Any]]]
_Output = tuple[int, Any] | ApiError | None  # a piece with the index of its choice, or the end


class Job:
    """Made on the event loop, run on one of the queue's threads. The model never waits for the reader: the context
    bounds how many pieces can pile up."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._loop = asyncio.get_running_loop()
        self._output: asyncio.Queue[_Output] = asyncio.Queue()
        self._ended = threading.Event()

    async def pieces(self) -> AsyncIterator[tuple[int, Any]]:
        while item := await self._output.get():
            if isinstance(item, ApiError):
                # A copy: `item` and its traceback would keep each other, and the request, until a full collection.
                raise ApiError(item.status, str(item), param=item.param, code=item.code)
            yield item

    def end(self, error: ApiError) -> None:
        """Stop the work at its next token or prefill chunk. A reader that is still there gets `error`."""
        self._ended.set()
        self._send(error)

    def run(self, width: int) -> None:
        """`width` of its choices are under way at once."""
        try:
            for item in interleave(self._work(self._ended.is_set), width):
                if self._ended.is_set():
                    return
                self._send(item)
            self._send(None)
        except Exception as error:  # whatever it was, the thread must live for the next job
            self._send(as_api_error(error))

    def _send(self, item: _Output) -> None:
        self._loop.call_soon_threadsafe(self._output.put_nowait, item)


class JobQueue:
    def __init__(self, parallel: int, max_waiting: int) -> None:
        self._parallel, self._max_waiting = parallel, max_waiting
        self._jobs: deque[Job] = deque()  # waiting
        self._running: set[Job] = set()
        self._closed = False
        self._changed = threading.Condition()
        self._threads = [threading.Thread(target=self._run_jobs, name="job", daemon=True) for _ in range(parallel)]
        for thread in self._threads:
            thread.start()

    def __len__(self) -> int:
        """The jobs that are running or waiting."""
        with self._changed:
            return len(self._jobs) + len(self._running)

    def running(self) -> int:
        return len(self._running)

    def waiting(self) -> int:
        return len(self._jobs)

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._closed:
                raise _shutting_down()
            if len(self) >= self._parallel + self._max_waiting:
                message = f"The model is busy and {self._max_waiting} requests are waiting. Try again shortly."
                raise ApiError(429, message, code="queue_full")
            self._jobs.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """A waiting job gives up its place at once. For a finished one this does nothing."""
        job.end(ApiError(499, "The client hung up."))
        with self._changed:
            if job in self._jobs:
                self._jobs.remove(job)

    def close(self) -> None:
        """End every job, and wait until the model is no longer in use."""
        with self._changed:
            self._closed = True
            for job in [*self._running, *self._jobs]:
                job.end(_shutting_down())
            self._jobs.clear()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _run_jobs(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """False once the queue is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            if self._closed:
                return False
            job = self._jobs.popleft()
            self._running.add(job)
        job.run(self._parallel)
        with self._changed:
            self._running.remove(job)
        return True


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")
