"""A model's tokenizer and chat template, and the prompts that they make for another runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.chat.messages import check_messages
from runner.chat.template import ChatTemplate, load_template
from runner.errors import InputError, ModelError
from runner.tokenizing import open_tokenizer, tokenizer_errors

SAMPLE_QUESTION = "What is the capital of France?"
# With no template to ask, these are likelier to end an answer than the other stop tokens.
_TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<|return|>", "<|end|>")
_REPLY = "A reply of the assistant"


@dataclass(frozen=True)
class RunnerPrompt:
    """Text and a BOS count, as ExecuTorch's C++ runner takes them, and the ids that they should come to."""

    text: str
    num_bos: int
    ids: list[int]


class ChatVocabulary:
    """A tokenizer with the chat template beside it. `path` is its file or folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokenizer = open_tokenizer(path)
        self.file = Path(self.tokenizer.path)
        self.folder = self.file.parent

    @cached_property
    def template(self) -> ChatTemplate | None:
        return load_template(self.folder)

    @cached_property
    def _after_reply(self) -> str:
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]
        try:
            text = self.template.render(turns, add_generation_prompt=False) if self.template else ""
        except InputError:
            text = ""
        return text.partition(_REPLY)[2].lstrip()

    @property
    def unknown_turn_end(self) -> str | None:
        """A well-known marker that the template writes after an answer, and that the tokenizer would spell out."""
        written = (name for name in _TURN_ENDS if self._after_reply.startswith(name))
        return next((name for name in written if name not in self.tokenizer.added_tokens), None)

    @cached_property
    def answer_end_id(self) -> int | None:
        """The token after a finished answer. The template knows better than the config files."""
        after, added = self._after_reply, self.tokenizer.added_tokens
        markers = [name for name in added if name.strip() and after.startswith(name)]
        if markers:
            return added[max(markers, key=len)]
        ends = (added[name] for name in _TURN_ENDS if added.get(name) in self.tokenizer.stop_ids)
        return next(ends, self.tokenizer.eos_id)

    @cached_property
    def added_bos(self) -> list[int]:
        """What the tokenizer puts before a raw prompt."""
        framed, bare = self.tokenizer.encode("a"), self.tokenizer.encode("a", False)
        return framed[: framed.index(bare[0])] if bare else []

    def name_of(self, token_id: int) -> str | None:
        return self.tokenizer.id_to_token(token_id) if token_id < self.tokenizer.vocab_size else None

    def describe_token(self, token_id: int) -> str:
        return f"{token_id} {self.name_of(token_id) or ''}".rstrip(" ")

    def raw_prompt(self, text: str) -> RunnerPrompt:
        with tokenizer_errors(InputError):
            ids = self.tokenizer.encode(text, False)
        bos = [] if ids[: len(self.added_bos)] == self.added_bos else self.added_bos
        return RunnerPrompt(text, len(bos), bos + ids)

    def chat_prompt(self, messages: Sequence[Any], arguments: Mapping[str, Any] | None = None) -> RunnerPrompt:
        """The template gets `arguments`. It writes any BOS, so the runner must add none."""
        if self.template is None:
            raise ModelError(f"{self.folder} has no chat template. Give a raw prompt instead of messages.")
        text = self.template.render(check_messages(messages), arguments=arguments)
        with tokenizer_errors(InputError):
            return RunnerPrompt(text, 0, self.tokenizer.encode_parts([(text, True)]))

    def picture_question(self, text: str, image_token: str) -> str:
        """One user turn, in which the template has written `image_token` for a picture."""
        parts = [{"type": "image"}, {"type": "text", "text": text}]
        rendered = self.template.render([{"role": "user", "content": parts}]) if self.template else ""
        if rendered.count(image_token) != 1:
            raise ModelError(f"{self.folder} has no chat template that shows a picture. Put the model's own there.")
        return rendered

    def question(self, text: str) -> RunnerPrompt:
        """One user turn, or the bare text for a model with no template."""
        return self.chat_prompt([{"role": "user", "content": text}]) if self.template else self.raw_prompt(text)
