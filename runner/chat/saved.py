"""A saved chat: a plain JSON list of messages, in OpenAI's shape. Its pictures are in it, as data URLs."""

import json
from pathlib import Path

from runner import disk
from runner.chat.messages import TEXT_ONLY, Message, as_parts, check_messages
from runner.errors import InputError
from runner.files import read_bytes

_MAX_BYTES = 512 << 20


def load_chat(path: Path, takes_pictures: bool = False) -> list[Message]:
    """A message with pictures has a list of parts, and any other a string."""
    data = read_bytes(path, _MAX_BYTES)
    try:
        given = json.loads(data)
        messages = [] if given == [] else check_messages(given, takes_pictures=True)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a saved chat, which is a JSON list of messages: {error}") from None
    for message in messages:
        if pictures := message.pop("pictures", None):
            if not takes_pictures:
                raise InputError(f"The chat in {path} has pictures. {TEXT_ONLY}")
            message["content"] = as_parts(message["content"], ({"type": "image", "image": each} for each in pictures))
    return messages


def save_chat(path: Path, messages: list[Message]) -> None:
    """Replaces an earlier chat, but no other file."""
    text = json.dumps(list(map(_with_data_urls, messages)), ensure_ascii=False, indent=2) + "\n"
    if len(text.encode()) > _MAX_BYTES:
        raise InputError(f"This chat is larger than {_MAX_BYTES >> 20} MB, which is the limit. Use smaller pictures.")
    try:
        if path.exists() and not (path.is_file() and path.stat().st_size == 0):
            load_chat(path, takes_pictures=True)
        disk.write_output(path, text)
    except InputError:
        raise InputError(f"{path} exists and is not a saved chat. Choose another name.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another place.") from None


def _with_data_urls(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    from runner.chat.pictures import as_url_part

    return message | {
        "content": [as_url_part(part["image"]) if "image" in part else part for part in message["content"]]
    }
