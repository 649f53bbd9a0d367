"""Errors in the shape of OpenAI's API."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from runner.errors import ContextError, InputError, RunnerError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = str(self).encode(errors="backslashreplace").decode()  # it may quote half a surrogate pair
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error), code="context_length_exceeded" if isinstance(error, ContextError) else None)
    if isinstance(error, RunnerError):
        return ApiError(500, str(error))
    logging.getLogger(__name__).error("A request failed", exc_info=error)
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
