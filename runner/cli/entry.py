"""Picks the command, and turns whatever ends it into an exit status and at most one line."""

import gc
import importlib
import os
import sys
from typing import NoReturn

import click

from runner.errors import RunnerError

# Each lives in the module of its name, as `command`. The summaries are here so that --help imports none of them.
_COMMANDS = {
    "run": "Answer one prompt.",
    "chat": "Talk to a model in the terminal.",
    "serve": "Serve a model with OpenAI's API.",
    "export": "Write a Hugging Face model as a .pte.",
    "tokenize": "Show a text's tokens, or decode ids.",
    "inspect": "Describe a .pte without loading it.",
    "check": "Find out whether a model will work on a phone.",
    "bench": "Measure speed and memory.",
    "cache": "List or clear exported models and compiled tokenizers.",
    "generate": "Generate with torchchat's names and flags.",
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f"runner.cli.{name}").command if name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup)
@click.version_option(package_name="llama-main")
def _commands() -> None:
    """Run a language model on your own CPU.

    \b
      llama-main run HuggingFaceTB/SmolLM2-360M-Instruct "Why is the sky blue?"
    With the flags of ExecuTorch's llama_main (--helpfull lists them):
      llama-main --model_path M.pte --tokenizer_path tokenizer.json --prompt "Once"
    """


def _dispatch(args: list[str]) -> None:
    if args and args[0].startswith("-") and args[0] not in ("--help", "--version"):
        importlib.import_module("runner.cli.drop_in").run(args)
        return
    # Not `_commands.main`, which exits 1 on Ctrl-C and on a closed pipe.
    with _commands.make_context("llama-main", args or ["--help"]) as context:
        _commands.invoke(context)


def _tune_process() -> None:
    gc.set_threshold(100_000)  # collections during imports take a tenth of the time to the first token
    # Or numpy's BLAS threads spin for 0.1 s after it is imported, on the cores that the model needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


def _fail(message: object, status: int = 1) -> NoReturn:
    click.echo(f"llama-main: error: {' '.join(str(message).splitlines())}", err=True)
    sys.exit(status)


def main(args: list[str] | None = None) -> None:
    """Run the command line in `args`, by default the process's own."""
    _tune_process()
    try:
        _dispatch(sys.argv[1:] if args is None else args)
        sys.stdout.flush()
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (KeyboardInterrupt, click.Abort):
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
        sys.exit(_PIPE_CLOSED)
    except (RunnerError, OSError) as error:
        _fail(error)
    except MemoryError:
        _fail("out of memory. Close other programs, or use a smaller model or context.")
