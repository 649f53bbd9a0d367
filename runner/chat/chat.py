"""From a conversation to a turn that is ready to run: checks, the template, the context and constraints."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from runner.chat.history import drop_oldest_turns
from runner.chat.messages import Message, check_messages, plain_data
from runner.chat.prompt import Prompt, PromptEncoder
from runner.chat.reasoning import THINK_CLOSE, THINK_OPEN
from runner.chat.reply import ChatPiece, ChatResult
from runner.chat.template import ChatTemplate, load_template
from runner.chat.tools import CallParser, HermesCalls, LlamaCalls, Toolset, call_form, check_tools, json_rule
from runner.chat.turn import Cancelled, Turn
from runner.errors import ContextError, InputError
from runner.generation import Engine, Options
from runner.generation.engine import MAX_CHARACTERS_PER_TOKEN


class Chat:
    """Keeps no history: each call gets the whole conversation, and the engine reuses what its cache holds."""

    def __init__(self, engine: Engine, folder: Path, template_path: str | PathLike[str] | None = None) -> None:
        self._engine = engine
        self._folder = folder
        self._template_path = template_path

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        return load_template(self._folder, self._template_path)

    def stream(
        self, messages: Sequence[Mapping[str, Any]], options: Options, *, cancelled: Cancelled = None, **settings: Any
    ) -> Iterator[ChatPiece]:
        """The reply as it comes. `settings` are those of `prepare`."""
        return self.prepare(messages, options, **settings).stream(cancelled)

    def complete(self, messages: Sequence[Mapping[str, Any]], options: Options, **settings: Any) -> ChatResult:
        return self.prepare(messages, options, **settings).complete()

    def prepare(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Options,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        truncate: bool = True,
    ) -> Turn:
        """Check and encode a conversation without running the model. `truncate` lets the oldest turns go."""
        toolset = check_tools(tools, tool_choice, parallel_tool_calls)
        source = self._require_template().source(bool(toolset.tools))
        form = call_form(source)
        conversation = _with_calls_visible(check_messages(messages), source)
        if toolset.allowed:
            options = self._constrain_calls(options, toolset, form)
        arguments = _template_arguments(chat_template_kwargs, options)

        encode = functools.partial(self._encoder.encode, tools=toolset.tools or None, arguments=arguments)
        prompt, notices = self._fit(conversation, encode, options) if truncate else (encode(conversation), ())
        ids, opened = self._steer_reasoning(prompt, arguments.get("enable_thinking"), options, THINK_OPEN in source)
        options, stop_ids = self._stop_at_end_of_turn(options)
        return Turn(
            engine=self._engine,
            prompt_ids=ids,
            options=options,
            stop_ids=stop_ids,
            toolset=toolset,
            call_parser=form if form and toolset.allowed else CallParser,
            starts_in_reasoning=opened,
            may_reason=opened or not options.constrained,
            notices=notices,
        )

    def check_template(self) -> None:
        """Fail now, rather than at the first message, if there is no template or it is broken."""
        template = self._require_template()
        with contextlib.suppress(InputError):  # it may well refuse this conversation and take others
            template.render([{"role": "user", "content": "Hello"}])

    def _require_template(self) -> ChatTemplate:
        if self.template is None:
            raise InputError(
                f"The model in {self._folder} has no chat template, so it is probably a base model. "
                "Use an instruct model, give a template with --chat-template, or continue a raw prompt."
            )
        return self.template

    @functools.cached_property
    def _encoder(self) -> PromptEncoder:
        engine = self._engine
        return PromptEncoder(self._require_template(), engine.tokenizer, engine.context, engine.session.context_advice)

    def _fit(
        self, messages: list[Message], encode: Callable[[list[Message]], Prompt], options: Options
    ) -> tuple[Prompt, tuple[str, ...]]:
        """The prompt, less its oldest turns if they leave the reply too little room, and a notice of that."""
        context = self._engine.context
        longest = context - min(options.max_tokens or context, context // 4)

        def with_room(kept: list[Message]) -> Prompt | None:
            try:
                prompt = encode(kept)
            except ContextError:
                return None
            return prompt if len(prompt.ids) <= longest else None

        if prompt := with_room(messages):
            return prompt, ()
        kept, dropped = drop_oldest_turns(messages, lambda kept: bool(with_room(kept)), self._count, context // 4)
        turns = "turn was" if dropped == 1 else f"{dropped:,} turns were"
        notice = f"The oldest {turns} left out to fit the context of {context:,} tokens."
        return encode(kept), (notice,) if dropped else ()

    def _count(self, text: str) -> int:
        """Tokens in `text`, up to where it could not fit anyway."""
        start = text[: MAX_CHARACTERS_PER_TOKEN * self._engine.context]
        return len(self._engine.tokenizer.encode_parts([(start, False)]))

    def _steer_reasoning(self, prompt: Prompt, wanted: Any, options: Options, able: bool) -> tuple[list[int], bool]:
        """The prompt's ids, and whether they end inside a reasoning block."""
        end, encode = prompt.text.rstrip(), self._engine.tokenizer.encode_parts
        if end.endswith(THINK_OPEN):
            if wanted is False:  # this template opens the block whatever it is told (DeepSeek R1's)
                return prompt.ids + encode([(f"\n{THINK_CLOSE}\n\n", True)]), False
            return prompt.ids, True
        if wanted and able and options.constrained and not end.endswith(THINK_CLOSE):
            return prompt.ids + encode([(THINK_OPEN, True)]), True  # the constraint would not let the model open it
        return prompt.ids, False

    def _stop_at_end_of_turn(self, options: Options) -> tuple[Options, tuple[int, ...]]:
        marker = self._encoder.end_of_turn
        if marker is None or options.ignore_eos:
            return options, ()
        if marker in self._engine.tokenizer.added_tokens:
            return options, (self._engine.tokenizer.added_tokens[marker],)
        if options.constrained:
            return options, ()
        return replace(options, stop=(*options.stop, marker)), ()  # a template made for another vocabulary

    def _constrain_calls(
        self, options: Options, toolset: Toolset, form: type[HermesCalls | LlamaCalls] | None
    ) -> Options:
        if form is None:
            raise InputError(
                "This model's chat template has no tool calls in the Hermes or the Llama 3 form. "
                "Leave out tools, or use a model that has them, such as SmolLM3, Qwen or Llama 3.2."
            )
        if options.regex is not None or options.grammar is not None:
            raise InputError("tools cannot be used together with a regex or a grammar. Choose one.")
        if toolset.required:
            start = "calls"
        elif options.json_schema is not None:
            start = f"calls | answer\nanswer: {json_rule(options.json_schema)}"
        elif toolset.constrained:
            start = "anything"
        else:
            return options
        rules = form.grammar(toolset, self._engine.tokenizer.special_tokens)
        return replace(options, json_schema=None, grammar=f"start: {start}\n{rules}")


def _template_arguments(given: Mapping[str, Any] | None, options: Options) -> dict[str, Any]:
    arguments = plain_data({} if given is None else given, "chat_template_kwargs")
    if not isinstance(arguments, dict):
        raise InputError('chat_template_kwargs must be an object, such as {"enable_thinking": false}.')
    # Constrained output starts at once, so unless reasoning is asked for, the prompt should not promise any.
    return {"enable_thinking": False, **arguments} if options.constrained else arguments


def _with_calls_visible(messages: list[Message], source: str) -> list[Message]:
    if "tool_calls" in source or not any("tool_calls" in message for message in messages):
        return messages
    if call_form(source) is not HermesCalls:
        raise InputError("This model's chat template cannot show tool calls. Leave them out of the messages.")
    return [HermesCalls.write_into_content(message) for message in messages]
