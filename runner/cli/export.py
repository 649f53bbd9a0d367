"""llama-main export"""

import os
from pathlib import Path

import click

from runner.cli.output import notify, write
from runner.cli.progress import terminal_progress
from runner.errors import RunnerError
from runner.exporter import QUANTS
from runner.sources.checkpoint import Recipe
from runner.sources.publish import publish


@click.command()
@click.argument("model")
@click.option("-o", "--output", metavar="DIR", required=True, help="The folder for model.pte and the tokenizer.")
@click.option("--quant", type=click.Choice(QUANTS), help="[default: q8 for a small model, q4 for a large one]")
@click.option("--context", type=int, metavar="N", help="The most tokens of prompt and reply.  [default: 2048]")
@click.option("--calibrate", is_flag=True, help="Take longer, for 4-bit weights that are closer to the original.")
@click.option("--revision", metavar="REV", help="A branch, tag or commit on the Hub.")
def command(
    model: str, output: str, quant: str | None, context: int | None, calibrate: bool, revision: str | None
) -> None:
    """Write MODEL, a Hugging Face folder or name or a LoRA adapter, as DIR/model.pte, and print that path.

    DIR also gets the tokenizer, the chat template and the stop ids. DIR/device gets the tokenizer to ship to a phone,
    rewritten so that ExecuTorch's C++ tokenizer reads it correctly.
    """
    notices: list[str] = []

    def add_device_folder(stage: Path) -> None:
        notices.extend(_write_device_folder(stage))

    with terminal_progress() as progress:
        program = publish(model, output, Recipe.of(quant, context, calibrate), revision, progress, add_device_folder)
    notify(*notices)
    write(f"{program}\n")


def _write_device_folder(stage: Path) -> list[str]:
    from runner.validation.device_folder import write_device_folder

    try:
        return write_device_folder(stage, stage / "device").lines()
    except RunnerError as error:  # the export is still good on the desktop
        return [f"There is no tokenizer for the device: {error}".replace(f"{stage}{os.sep}", "")]
