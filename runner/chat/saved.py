"""A saved chat: a plain JSON list of messages, in OpenAI's shape."""

import json
from pathlib import Path

from runner.chat.messages import Message, check_messages
from runner.errors import InputError
from runner.files import read_bytes
from runner.sources import disk


def load_chat(path: Path) -> list[Message]:
    data = read_bytes(path)
    try:
        messages = json.loads(data)
        return [] if messages == [] else check_messages(messages)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a saved chat, which is a JSON list of messages: {error}") from None


def save_chat(path: Path, messages: list[Message]) -> None:
    """Replaces an earlier chat, but no other file."""
    try:
        if path.exists() and not (path.is_file() and path.stat().st_size == 0):
            load_chat(path)
        disk.write_output(path, json.dumps(messages, ensure_ascii=False, indent=2) + "\n")
    except InputError:
        raise InputError(f"{path} exists and is not a saved chat. Choose another name.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another place.") from None
