"""A saved chat: a plain JSON list of messages, in OpenAI's shape."""

import json
import os
from pathlib import Path

from runner.chat.messages import Message, check_messages
from runner.errors import InputError

_MAX_BYTES = 64 << 20


def load_chat(path: Path) -> list[Message]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"it is larger than {_MAX_BYTES >> 20} MB")
        messages = json.loads(data)
        return [] if messages == [] else check_messages(messages)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a saved chat, which is a JSON list of messages: {error}") from None


def save_chat(path: Path, messages: list[Message]) -> None:
    """Replaces an earlier chat, but no other file."""
    try:
        if path.exists() and not (path.is_file() and path.stat().st_size == 0):
            load_chat(path)
    except InputError:
        raise InputError(f"{path} exists and is not a saved chat. Choose another name.") from None
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{os.urandom(4).hex()}.tmp")
    try:
        temporary.write_text(json.dumps(messages, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
        temporary.replace(target)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another place.") from None
    finally:
        if temporary.exists():
            temporary.unlink()
