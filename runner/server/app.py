"""The routes of the OpenAI-compatible server."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from runner.api import EXCHANGES, ApiError, ServedModel, as_api_error
from runner.api.bodies import parse_json
from runner.api.response_input import STATELESS
from runner.chat import Chat
from runner.errors import RunnerError
from runner.generation import Engine
from runner.server.access import AccessControl
from runner.server.delivery import Delivery, error_response
from runner.server.jobs import JobQueue
from runner.server.monitoring import Metrics, Monitor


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
        self.settings = settings
        self._served = ServedModel(engine=engine, chat=chat, name=settings.model_name, think=settings.think)
        self._started = int(time.time())
        self.queue = JobQueue(engine.parallel, settings.max_waiting)
        self._metrics = Metrics(self.queue.running, self.queue.waiting)
        routes = [
            Route("/v1/chat/completions", self._generate, methods=["POST"]),
            Route("/v1/completions", self._generate, methods=["POST"]),
            Route("/v1/responses", self._generate, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/health", self._health),
            Route("/metrics", self._report_metrics),
        ]
        monitor = Middleware(Monitor, self._metrics, {route.path for route in routes})
        cors = Middleware(CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"])
        access = Middleware(AccessControl, settings.api_key, settings.origins)
        self.app = Starlette(
            routes=routes,
            # A browser's preflight request carries no key, so CORS answers before the key is asked for.
            middleware=[monitor, cors, access] if settings.origins else [monitor, access],
            exception_handlers=dict.fromkeys([ApiError, RunnerError, HTTPException], _handle_error),
        )

    async def _generate(self, http: Request) -> Response:
        body = parse_json(await self._body(http), "The request's body")
        return Delivery(self.queue, EXCHANGES[http.scope["route"].path](self._served, body))

    async def _report_metrics(self, http: Request) -> Response:
        return self._metrics.response()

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
            "max_model_len": self._served.engine.context,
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


async def _handle_error(http: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error))
    path = http.scope["path"]
    if path.startswith(("/v1/responses/", "/v1/conversations")):
        way_out = f"{STATELESS} to POST /v1/responses"
    else:
        way_out = f"Use POST {', '.join(EXCHANGES)}, or GET /v1/models, /health or /metrics"
    response = error_response(ApiError(error.status_code, f"There is no {http.method} {path}. {way_out}."))
    response.headers.update(error.headers or {})
    return response
