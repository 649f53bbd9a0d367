"""The two shapes of OpenAI's replies, chat and completion, each whole and as a stream of chunks."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from runner.chat import ChatPiece
from runner.chat.reply import collect_reply
from runner.generation import Piece
from tokenizer import Tokenizer

Json = dict[str, Any]
AnyPiece = TypeVar("AnyPiece", bound=Piece)
_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Reply(ABC, Generic[AnyPiece]):
    _ID_PREFIX: str
    _WHOLE_OBJECT: str
    _CHUNK_OBJECT: str

    def __init__(self, model_name: str, tokenizer: Tokenizer) -> None:
        self._head = {"id": self._ID_PREFIX + os.urandom(12).hex(), "created": int(time.time()), "model": model_name}
        self._tokenizer = tokenizer

    def whole(self, pieces: Sequence[AnyPiece]) -> Json:
        choice = {"index": 0, **self._whole_choice(pieces), "finish_reason": pieces[-1].finish_reason}
        return self._head | {"object": self._WHOLE_OBJECT, "choices": [choice], "usage": _usage(pieces[-1])}

    def chunks(self, piece: AnyPiece, include_usage: bool) -> Iterator[Json]:
        head = self._head | {"object": self._CHUNK_OBJECT} | ({"usage": None} if include_usage else {})
        for choice in self._chunk_choices(piece):
            yield head | {"choices": [{"index": 0, "logprobs": None, "finish_reason": None, **choice}]}
        if piece.finish_reason and include_usage:
            yield head | {"choices": [], "usage": _usage(piece)}

    @abstractmethod
    def _whole_choice(self, pieces: Sequence[AnyPiece]) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, piece: AnyPiece) -> Iterator[Json]: ...

    def _bytes(self, token_id: int) -> bytes:
        # A model's vocabulary is often padded past its tokenizer's.
        return self._tokenizer.token_bytes(token_id) if token_id < self._tokenizer.vocab_size else b""


class ChatReply(Reply[ChatPiece]):
    _ID_PREFIX, _WHOLE_OBJECT, _CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _begun = False
    _calls_sent = 0

    def _whole_choice(self, pieces: Sequence[ChatPiece]) -> Json:
        reply = collect_reply((), pieces)
        message = reply.message | {"refusal": None}
        if reply.tool_calls and not reply.text:
            message["content"] = None
        return {"message": message, "logprobs": self._logprobs(pieces)} | _notices(reply.notices)

    def _chunk_choices(self, piece: ChatPiece) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield {"delta": {"role": "assistant", "content": ""}}
        calls = [{"index": index, **call} for index, call in enumerate(piece.tool_calls, self._calls_sent)]
        self._calls_sent += len(calls)
        delta = {"content": piece.text, "reasoning_content": piece.reasoning, "tool_calls": calls}
        delta = {key: value for key, value in delta.items() if value}
        if delta or piece.logprob:
            yield {"delta": delta, "logprobs": self._logprobs([piece])}
        if piece.finish_reason:
            yield {"delta": {}, "finish_reason": piece.finish_reason} | _notices(piece.notices)

    def _logprobs(self, pieces: Sequence[ChatPiece]) -> Json | None:
        content = [
            self._entry(scored.token_id, scored.logprob) | {"top_logprobs": [self._entry(*top) for top in scored.top]}
            for piece in pieces
            if (scored := piece.logprob)
        ]
        return {"content": content, "refusal": None} if content else None

    def _entry(self, token_id: int, logprob: float) -> Json:
        spelt = self._bytes(token_id)
        return {"token": spelt.decode(errors="replace"), "logprob": max(_IMPOSSIBLE, logprob), "bytes": list(spelt)}


class CompletionReply(Reply[Piece]):
    _ID_PREFIX, _WHOLE_OBJECT, _CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"
    _offset = 0

    def _whole_choice(self, pieces: Sequence[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces), "logprobs": self._logprobs(pieces)}

    def _chunk_choices(self, piece: Piece) -> Iterator[Json]:
        if piece.text or piece.logprob or piece.finish_reason:
            yield self._whole_choice([piece]) | {"finish_reason": piece.finish_reason}

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece in pieces:
            if scored := piece.logprob:
                table["tokens"].append(self._name(scored.token_id))
                table["token_logprobs"].append(max(_IMPOSSIBLE, scored.logprob))
                table["top_logprobs"].append({self._name(id): max(_IMPOSSIBLE, value) for id, value in scored.top})
                table["text_offset"].append(self._offset)
            self._offset += len(piece.text)
        return table if table["tokens"] else None

    def _name(self, token_id: int) -> str:
        """Names are keys here, so two halves of characters must not get the same one."""
        spelt = self._bytes(token_id)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


def _notices(notices: Sequence[str]) -> Json:
    return {"notices": list(notices)} if notices else {}


def _usage(last: Piece) -> Json:
    assert last.stats
    return {
        "prompt_tokens": last.stats.prompt_tokens,
        "completion_tokens": last.stats.generated_tokens,
        "total_tokens": last.stats.prompt_tokens + last.stats.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": last.stats.reused_tokens},
    }
