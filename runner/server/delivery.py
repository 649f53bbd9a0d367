"""Queues one generation and sends its reply, whole or as server-sent events, for as long as the client listens."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from runner.generation import Piece
from runner.server.errors import ApiError
from runner.server.jobs import Job, JobQueue, Work
from runner.server.replies import Reply
from runner.server.requests import Request

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Delivery(Response):
    """Starlette's own responses notice a hang-up only once they stream. This one also does while it waits."""

    def __init__(self, queue: JobQueue, work: Work, request: Request, reply: Reply) -> None:
        super().__init__()
        self._queue, self._job, self._request, self._reply = queue, Job(work), request, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_hang_up(receive))
        try:
            self._queue.submit(self._job)
            if self._request.stream:
                await self._send_events(self._job.pieces(), send)
            else:
                pieces = [piece async for piece in self._job.pieces()]
                await JSONResponse(self._reply.whole(pieces))(scope, receive, send)
        except ApiError as error:
            await error.response()(scope, receive, send)
        finally:
            watcher.cancel()
            self._queue.cancel(self._job)

    async def _cancel_on_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._queue.cancel(self._job)

    async def _send_events(self, pieces: AsyncIterator[Piece], send: Send) -> None:
        piece = await anext(pieces)  # until the first one, an error can still have a status of its own
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            while True:
                chunks = self._reply.chunks(piece, self._request.include_usage)
                if events := b"".join(_event(json.dumps(chunk)) for chunk in chunks):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                if piece.finish_reason:
                    break
                await asyncio.sleep(0)  # with pieces piled up, nothing else here lets the loop see a hang-up
                piece = await anext(pieces)
            last = "[DONE]"
        except ApiError as error:
            last = json.dumps(error.body())
        await send({"type": "http.response.body", "body": _event(last)})


def _event(data: str) -> bytes:
    return f"data: {data}\n\n".encode()
