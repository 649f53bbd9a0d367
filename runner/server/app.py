"""The routes of the OpenAI-compatible server."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from runner.chat import Chat
from runner.errors import RunnerError
from runner.generation import Engine, Piece
from runner.server.access import AccessControl
from runner.server.delivery import Delivery
from runner.server.errors import ApiError, as_api_error
from runner.server.jobs import JobQueue
from runner.server.replies import ChatReply, CompletionReply
from runner.server.requests import read_chat_request, read_completion_request


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str
    api_key: str | None = None
    origins: Sequence[str] = ()
    max_waiting: int = 32
    max_body_bytes: int = 4 << 20
    timeout_seconds: float = 30.0
    think: bool = True


class Service:
    """One model behind one queue. Only the queue's threads run the template, the tokenizer's encoder and the model."""

    def __init__(self, engine: Engine, chat: Chat, settings: Settings) -> None:
        self._engine, self._chat, self.settings = engine, chat, settings
        self._started = int(time.time())
        self.queue = JobQueue(engine.parallel, settings.max_waiting)
        cors = Middleware(CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"])
        access = Middleware(AccessControl, settings.api_key, settings.origins)
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", self._chat_completions, methods=["POST"]),
                Route("/v1/completions", self._completions, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/health", self._health),
            ],
            # A browser's preflight request carries no key, so CORS answers first.
            middleware=[cors, access] if settings.origins else [access],
            exception_handlers=dict.fromkeys([ApiError, RunnerError, HTTPException], _error_response),
        )

    async def _chat_completions(self, http: Request) -> Response:
        request = read_chat_request(await self._body(http), self._engine.options)
        if not self.settings.think:
            request.settings["chat_template_kwargs"].setdefault("enable_thinking", False)

        def work(cancelled: Callable[[], bool]) -> Iterator[Piece]:
            # The client owns the history, so nothing is cut from it.
            turn = self._chat.prepare(request.messages, request.options, truncate=False, **request.settings)
            return turn.stream(cancelled)

        return Delivery(self.queue, work, request, ChatReply(self.settings.model_name, self._engine.tokenizer))

    async def _completions(self, http: Request) -> Response:
        request = read_completion_request(await self._body(http), self._engine.options)

        def work(cancelled: Callable[[], bool]) -> Iterator[Piece]:
            prompt = request.prompt
            pieces = self._engine.stream(self._engine.encode(prompt), request.options, cancelled=cancelled)
            if not request.echo:
                return pieces
            echo = prompt if isinstance(prompt, str) else self._engine.tokenizer.decode(prompt)
            return chain([Piece(echo, None)], pieces)

        return Delivery(self.queue, work, request, CompletionReply(self.settings.model_name, self._engine.tokenizer))

    async def _models(self, http: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._describe_model()]})

    async def _model(self, http: Request) -> Response:
        if http.path_params["name"] != self.settings.model_name:
            raise ApiError(404, f"This server has only the model {self.settings.model_name}.", code="model_not_found")
        return JSONResponse(self._describe_model())

    async def _health(self, http: Request) -> Response:
        return JSONResponse({"status": "ok", "requests": len(self.queue)})

    def _describe_model(self) -> dict[str, Any]:
        return {
            "id": self.settings.model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "llama-main",
            "max_model_len": self._engine.context,
        }

    async def _body(self, http: Request) -> bytes:
        limit, seconds = self.settings.max_body_bytes, self.settings.timeout_seconds
        too_large = ApiError(413, f"The request is larger than {limit:,} bytes. Shorten it, or raise --max-body-mb.")
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(seconds):
                async for chunk in http.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise ApiError(408, f"The request's body did not arrive within {seconds:g} seconds.") from None
        return bytes(body)


async def _error_response(http: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return as_api_error(error).response()
    routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
    response = ApiError(error.status_code, f"There is no {http.method} {http.scope['path']}. Use {routes}.").response()
    response.headers.update(error.headers or {})
    return response
