"""The output items of /v1/responses, and the events that build each of them."""

from collections.abc import Iterator

from runner.api.bodies import Json
from runner.api.exchange import new_id
from runner.chat.tools import ToolCall


class OutputItems:
    """Each method gives the events of what it adds, and does its work as they are read."""

    def __init__(self) -> None:
        self.finished: list[Json] = []
        self.has_message = False
        self._item: Json | None = None  # the reasoning or the message that is being written
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    def add_reasoning(self, text: str) -> Iterator[Json]:
        yield from self._continue({"type": "reasoning", "summary": []}, "rs_")
        self._texts.append(text)
        yield self._text_event("response.reasoning_text.delta", delta=text)

    def add_text(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        yield from self._continue({"type": "message", "role": "assistant"}, "msg_")
        self.has_message = True
        self._texts.append(text)
        self._logprobs += logprobs
        yield self._text_event("response.output_text.delta", delta=text, logprobs=logprobs)

    def add_call(self, call: ToolCall) -> Iterator[Json]:
        yield from self.close()
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call["id"], "name": name}
        yield self._event("response.output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        yield self._event("response.function_call_arguments.delta", item_id=item["id"], delta=arguments)
        yield self._event("response.function_call_arguments.done", item_id=item["id"], name=name, arguments=arguments)
        yield self._finish(item | {"arguments": arguments, "status": "completed"})

    def close(self, status: str = "completed") -> Iterator[Json]:
        if self._item is None:
            return
        part = self._part()
        logprobs = {"logprobs": self._logprobs} if "logprobs" in part else {}
        yield self._text_event(f"response.{part['type']}.done", text=part["text"], **logprobs)
        yield self._text_event("response.content_part.done", part=part)
        yield self._finish(self._item | {"content": [part], "status": status})
        self._item, self._texts, self._logprobs = None, [], []

    def _continue(self, item: Json, id_prefix: str) -> Iterator[Json]:
        """Go on with the open item if it is of this type, or else begin one."""
        if self._item and self._item["type"] == item["type"]:
            return
        yield from self.close()
        self._item = {"id": new_id(id_prefix), **item}
        yield self._event("response.output_item.added", item=self._item | {"content": [], "status": "in_progress"})
        yield self._text_event("response.content_part.added", part=self._part())

    def _part(self) -> Json:
        text = "".join(self._texts)
        if self._item and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._logprobs)}

    def _finish(self, item: Json) -> Json:
        event = self._event("response.output_item.done", item=item)
        self.finished.append(item)
        return event

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "output_index": len(self.finished), **fields}

    def _text_event(self, kind: str, **fields: object) -> Json:
        assert self._item
        return self._event(kind, item_id=self._item["id"], content_index=0, **fields)
