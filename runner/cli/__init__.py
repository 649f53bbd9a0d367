"""The `llama-main` command. This package is the only code that prints or exits."""

from runner.cli.entry import main

__all__ = ["main"]
