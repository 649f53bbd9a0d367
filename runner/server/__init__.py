"""An OpenAI-compatible HTTP server for a language model, an embedding model, or one of each."""

from runner.server.app import Service, Settings
from runner.server.listener import Server, listen

__all__ = ["Server", "Service", "Settings", "listen"]
