"""Who may call the server."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from runner.api import ApiError
from runner.server.delivery import error_response


class AccessControl:
    def __init__(self, app: ASGIApp, api_key: str | None, origins: Sequence[str]) -> None:
        self._app, self._api_key, self._origins = app, api_key, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        # Leaving out CORS headers only hides the reply: any web page could still keep the model busy. Browsers
        # name the page's origin on every POST, even when its DNS name has been pointed at this machine.
        origin = headers.get("origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            return ApiError(403, f"Pages from {origin} may not call this server. Start it with --allow-origin.")
        if self._api_key is None or path == "/health":
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode()):
            return None
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return ApiError(401, message, code="invalid_api_key")
