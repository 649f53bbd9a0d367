"""Conversations on the generate loop: templates, history that fits the context, reasoning and tool calls."""

from runner.chat.chat import Chat
from runner.chat.reply import ChatPiece, ChatResult
from runner.chat.template import ChatTemplate, load_template

__all__ = ["Chat", "ChatPiece", "ChatResult", "ChatTemplate", "load_template"]
