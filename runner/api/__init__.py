"""OpenAI's requests and replies, with no HTTP in them: the server and `batch` both speak through this package."""

from runner.api.chat import ChatExchange
from runner.api.completions import CompletionExchange
from runner.api.errors import ApiError, as_api_error
from runner.api.exchange import Exchange
from runner.api.responses import ResponseExchange
from runner.api.served import ServedModel
from runner.api.usage import EmbeddingUsage, Usage

__all__ = [
    "EXCHANGES",
    "ApiError",
    "ChatExchange",
    "CompletionExchange",
    "EmbeddingUsage",
    "Exchange",
    "ServedModel",
    "Usage",
    "as_api_error",
]

EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponseExchange,
}
