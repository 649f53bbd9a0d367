"""An OpenAI-compatible HTTP server for one model."""

from runner.server.app import Service, Settings
from runner.server.listener import Server, listen

__all__ = ["Server", "Service", "Settings", "listen"]
