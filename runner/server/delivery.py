"""Queues one request and sends its reply, whole or as server-sent events, for as long as the client listens."""

import asyncio
import json
from typing import TYPE_CHECKING

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from runner.api import ApiError, Exchange
from runner.api.bodies import Json
from runner.generation import Piece
from runner.server.queueing import QueuedRequest, RequestQueue

if TYPE_CHECKING:
    from runner.api.embeddings import EmbeddingExchange

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_ERROR_HEADERS = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body(), error.status, _ERROR_HEADERS.get(error.status))


class QueuedResponse(Response):
    """Starlette's own responses notice a hang-up only once they stream. This one also does while it waits."""

    def __init__(self, queue: RequestQueue, exchange: "Exchange | EmbeddingExchange") -> None:
        super().__init__()
        self._queue, self._request, self._exchange = queue, QueuedRequest(exchange.open), exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_hang_up(receive))
        scope["record"].usage = self._exchange.usage
        try:
            self._queue.submit(self._request)
            if isinstance(self._exchange, Exchange) and self._exchange.streamed:
                await self._send_events(self._exchange, scope, send)
            else:
                async for choice, piece in self._request.pieces():
                    self._exchange.add(choice, piece)
                await JSONResponse(self._exchange.whole())(scope, receive, send)
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        finally:
            watcher.cancel()
            self._queue.cancel(self._request)

    async def _cancel_on_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._queue.cancel(self._request)

    async def _send_events(self, exchange: Exchange, scope: Scope, send: Send) -> None:
        pieces = self._request.pieces()
        item: tuple[int, Piece] | None = await anext(pieces)  # until the first, an error can have a status of its own
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            while item:
                if events := _encoded(exchange, exchange.add(*item)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                await asyncio.sleep(0)  # with pieces piled up, nothing else here lets the loop see a hang-up
                item = await anext(pieces, None)
            last = _encoded(exchange, exchange.end()) + (b"" if exchange.named_events else b"data: [DONE]\n\n")
        except ApiError as error:
            scope["record"].status = error.status
            last = _encoded(exchange, exchange.fail(error))
        await send({"type": "http.response.body", "body": last})


def _encoded(exchange: Exchange, events: list[Json]) -> bytes:
    named = exchange.named_events
    lines = ((f"event: {event['type']}\n" if named else "") + f"data: {json.dumps(event)}\n\n" for event in events)
    return "".join(lines).encode()
