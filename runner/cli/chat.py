"""`llama-main chat`: a conversation in the terminal."""

import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.cli.chat_input import read_messages
from runner.cli.options import model_options, open_model, prompt_cache_option, sampling_options
from runner.cli.output import notify, notify_if_cut_short, write
from runner.cli.replies import or_default, show, system_option, template_arguments, template_options
from runner.errors import InputError

if TYPE_CHECKING:
    from runner.chat import Chat, ChatResult
    from runner.generation import Engine, Options

_HELP = '''\
/reset       Forget the conversation, but keep the system prompt
/save FILE   Write the conversation as a JSON list of messages
/load FILE   Go on with a saved conversation
/stats       Show the last reply's tokens and speed
/help        Show this
/exit        Leave, as Ctrl-D does

Ctrl-C ends a reply. For several lines, paste them, press Alt-Enter, or put them between """ and """.
To send text that looks like a command, start it with a space.
'''
_COMMAND = re.compile(r"/([a-z]+|\?)(?:[ \t]+(.*?))?\s*")


@click.command("chat")
@click.argument("model", required=False)
@system_option
@template_options
@sampling_options
@prompt_cache_option
@model_options
def command(
    model: str | None,
    system: str | None,
    no_think: bool,
    chat_template: str | None,
    sampling: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Talk to a model in the terminal. Type /help there for its commands.

    MODEL is a .pte, a folder or a Hub name; without it, a small default is used.
    """
    from runner.chat import Chat

    with closing(open_model(or_default(model), loading)) as engine:
        chat = Chat(engine, engine.folder, chat_template)
        chat.check_template()
        conversation = _Conversation(engine, chat, engine.options(**sampling), template_arguments(no_think), system)
        if sys.stdin.isatty():
            notify("Type /help for commands. Ctrl-C ends a reply, and Ctrl-D leaves.")
        for text in read_messages():
            found = _COMMAND.fullmatch(text)
            if found and found[1] in ("exit", "quit", "bye"):
                return
            try:
                if found:
                    conversation.obey(found[1], found[2] or "")
                else:
                    conversation.answer(text)
            except InputError as error:  # the conversation is as it was, and goes on
                notify(str(error))


class _Conversation:
    def __init__(
        self, engine: "Engine", chat: "Chat", options: "Options", arguments: dict[str, Any], system: str | None
    ) -> None:
        self._engine, self._chat, self._options, self._arguments = engine, chat, options, arguments
        self._messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
        self._last: ChatResult | None = None
        self._told: tuple[str, ...] = ()  # the same turns are left out for a while, and once is enough to say so

    def answer(self, text: str) -> None:
        from runner.chat.reply import collect_reply

        asked = [*self._messages, {"role": "user", "content": text}]
        with _catching_ctrl_c() as interrupted:
            turn = self._chat.prepare(asked, self._options, chat_template_kwargs=self._arguments)
            reply = collect_reply(turn.prompt_ids, show(turn.stream(interrupted.is_set), self._told))
        notify_if_cut_short(self._engine, self._options, reply.finish_reason, reply.stats)
        if sys.stdout.isatty():
            write("\n")
        self._last, self._told = reply, turn.notices
        if reply.text or reply.finish_reason != "cancelled":
            self._messages = [*asked, reply.message]

    def obey(self, name: str, argument: str) -> None:
        from runner.chat.saved import load_chat, save_chat

        match name:
            case "help" | "?":
                write(_HELP)
            case "reset" | "clear":
                self._start_from([message for message in self._messages[:1] if message["role"] == "system"])
                notify("The conversation is forgotten.")
            case "save":
                save_chat(_path(name, argument), self._messages)
                notify(f"Saved {len(self._messages):,} messages to {argument}.")
            case "load":
                self._start_from(load_chat(_path(name, argument)))
                notify(f"Loaded {len(self._messages):,} messages from {argument}.")
            case "stats":
                write(self._describe_last())
            case _:
                raise InputError(f"There is no command /{name}. Type /help for the list.")

    def _start_from(self, messages: list[dict[str, Any]]) -> None:
        self._messages, self._last, self._told = messages, None, ()

    def _describe_last(self) -> str:
        if self._last is None:
            return "There is no reply yet.\n"
        stats = self._last.stats
        return (
            f"prompt   {stats.prompt_tokens:,} tokens, {stats.reused_tokens:,} of them reused; "
            f"first token after {stats.prefill_ms:,.0f} ms\n"
            f"reply    {stats.generated_tokens:,} tokens at {stats.decode_tokens_per_second:,.1f} tokens/s\n"
            f"context  {stats.prompt_tokens + stats.generated_tokens:,} of {self._engine.context:,} tokens\n"
        )


def _path(command: str, argument: str) -> Path:
    name = argument[1:-1] if re.fullmatch(r"""(["']).*\1""", argument) else argument
    if not name or "\0" in name:
        raise InputError(f"/{command} needs a file's name, as in /{command} chat.json.")
    return Path(os.path.expanduser(os.fsdecode(name.encode(errors="surrogateescape"))))  # UTF-8 under any locale


@contextmanager
def _catching_ctrl_c() -> Iterator[threading.Event]:
    """The loop then stops between two model calls, with its cache whole, rather than inside one."""
    pressed = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)
