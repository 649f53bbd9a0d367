"""Conversations on the generate loop: templates, history that fits the context, reasoning and tool calls."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.chat.chat import Chat
    from runner.chat.reply import ChatPiece, ChatResult
    from runner.chat.template import ChatTemplate, load_template

__all__ = ["Chat", "ChatPiece", "ChatResult", "ChatTemplate", "load_template"]

# Imported on first use, so that `run` can start the sandbox first and have Jinja load while numpy does.
_HOMES = {
    "Chat": "chat",
    "ChatPiece": "reply",
    "ChatResult": "reply",
    "ChatTemplate": "template",
    "load_template": "template",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
