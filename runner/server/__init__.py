"""An OpenAI-compatible HTTP server for a language model, an embedding model, or one of each."""

from runner.server.app import ServerSettings, Service
from runner.server.listener import Server, listen

__all__ = ["Server", "Service", "ServerSettings", "listen"]
