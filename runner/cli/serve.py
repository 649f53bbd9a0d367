"""`llama-main serve`: an OpenAI-compatible server."""

import ipaddress
import signal
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from runner.cli.inputs import argument_text
from runner.cli.log import logging_to_stderr
from runner.cli.options import IMAGE_TILES_FLAG, model_options, open_embedding_model, open_model_for, parallel_option
from runner.cli.output import notify
from runner.cli.replies import model_name, or_default, template_options

if TYPE_CHECKING:
    from runner.api.embeddings import ServedEmbedder
    from runner.chat import Chat
    from runner.embedding import Embedder
    from runner.generation import Engine


@click.command("serve", context_settings={"show_default": True})
@click.argument("model", required=False)
@click.option("--embedding-model", metavar="MODEL", help="Serve /v1/embeddings with this one, beside MODEL or alone.")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 takes any free port.")
@click.option("--api-key", envvar="LLAMA_MAIN_API_KEY", show_envvar=True, metavar="KEY", help="Require this key.")
@click.option("--allow-origin", multiple=True, metavar="URL", help="Let pages from here call it. May be repeated.")
@click.option("--max-queue", type=click.IntRange(0), default=32, help="Requests that may wait; more get a 429.")
@click.option("--max-body-mb", type=click.IntRange(1), help="The largest request.  [default: 4; 64 with pictures]")
@click.option("--image-tiles", type=click.IntRange(1), metavar="N", help=IMAGE_TILES_FLAG.help)
@click.option(
    "--timeout", type=click.IntRange(1, 86400), default=30, help="Seconds before a stalled client is dropped."
)
@template_options
@parallel_option
@model_options
def command(
    model: str | None,
    embedding_model: str | None,
    host: str,
    port: int,
    api_key: str | None,
    allow_origin: tuple[str, ...],
    max_queue: int,
    max_body_mb: int | None,
    image_tiles: int | None,
    timeout: int,
    no_think: bool,
    chat_template: str | None,
    loading: dict[str, Any],
) -> None:
    """Serve a model with OpenAI's API: /v1/chat/completions, /v1/responses, /v1/completions and /v1/embeddings.

    MODEL is a .pte, a folder or a Hub name, of a language model or an embedding model. With no model at all, a small
    default is used.
    """
    if api_key is not None and not api_key.strip():
        raise click.UsageError("--api-key is empty. Give a key, or leave the flag out.")

    from runner.generation import Engine
    from runner.server import Server, ServerSettings, Service, listen

    model = or_default(model) if embedding_model is None else model
    settings = ServerSettings(
        model_name=model_name(model or ""),
        api_key=api_key and argument_text(api_key.strip(), "--api-key"),
        origins=[origin.rstrip("/") for origin in allow_origin],
        max_waiting=max_queue,
        timeout_seconds=timeout,
        think=not no_think,
        defaults={"image_tiles": image_tiles},
    )
    # The port comes first, so that one in use is reported before a long download.
    with listen(host, port) as listener, ExitStack() as stack:
        engine = chat = embedding = None
        if model is not None:
            loaded = stack.enter_context(
                closing(open_model_for(model, "generate" if embedding_model else None, loading))
            )
            if isinstance(loaded, Engine):
                engine, chat = loaded, _checked_chat(loaded, chat_template)
            else:
                embedding = _served_embedder(model, loaded)
        if embedding_model is not None:
            # Beside a language model, the flags that describe a file are that one's.
            own = {name: loading[name] for name in ("runtime", "threads")} if engine else loading
            embedder = stack.enter_context(closing(open_embedding_model(embedding_model, own)))
            embedding = _served_embedder(embedding_model, embedder)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            notify(f"Anyone who can reach {address} can use this server. Set --api-key to prevent that.")
        body_mb = max_body_mb or (64 if engine and engine.takes_pictures else 4)
        settings = replace(settings, max_body_bytes=body_mb << 20)
        server = Server(Service(engine, chat, settings, embedding))
        # uvicorn raises the signal again once it has shut down, and the default action would skip our own clean-up.
        signal.signal(signal.SIGTERM, server.handle_exit)
        names = " and ".join(model_name(each) for each in (model, embedding_model) if each is not None)
        notify(f"Serving {names} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        with logging_to_stderr():
            server.run([listener])


def _checked_chat(engine: "Engine", chat_template: str | None) -> "Chat":
    from runner.chat import Chat

    chat = Chat(engine, engine.folder, chat_template)
    engine.options()  # a bad generation_config.json, like a bad template, should fail now and not per request
    if chat.template is None:
        notify("This model has no chat template, so only /v1/completions will work.")
    else:
        chat.check_template()
    return chat


def _served_embedder(name: str, embedder: "Embedder") -> "ServedEmbedder":
    from runner.api.embeddings import ServedEmbedder

    return ServedEmbedder(name=model_name(name), embedder=embedder)
