"""On how many texts ExecuTorch's C++ tokenizer gives the ids of `tokenizers`, before and after `check --fix`."""

import json
import tempfile
import time
from pathlib import Path

import click

from runner.device.cpp_tokenizer import DeviceTokenizer, DeviceTokenizerError
from runner.device.tokenizer_folder import write_device_folder


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--texts", required=True, type=click.Path(exists=True, path_type=Path), help="A JSON list of strings.")
def command(folders: tuple[Path, ...], texts: Path) -> None:
    from tokenizers import Tokenizer

    strings = json.loads(texts.read_bytes())
    click.echo(f"| Family | Before, of {len(strings)} | After | Load time, after / before | Still differs on |")
    click.echo("|---|---|---|---|---|")
    for folder in folders:
        reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
        expected = [reference.encode(text).ids for text in strings]
        with tempfile.TemporaryDirectory() as scratch:
            found = write_device_folder(folder, Path(scratch)).comparison
            files = (place / "tokenizer.json" for place in (folder, Path(scratch)))
            (before, load_before), (after, load_after) = (_exact(p, strings, expected) for p in files)
        ratio = f"{load_after / load_before:.1f}" if load_before else ""
        left = ", ".join(ascii(each.text[:12]) for each in (*found.everyday, *found.rare))
        click.echo(f"| {folder.name} | {before} | {after} | {ratio} | {left} |")


def _exact(file: Path, strings: list[str], expected: list[list[int]]) -> tuple[str, float]:
    """The count of exact texts, and the seconds that it takes to start the tokenizer."""
    start = time.perf_counter()
    try:
        with DeviceTokenizer(file) as device:
            _ = device.eos_id  # which waits until it has loaded
            seconds = time.perf_counter() - start
            found = device.encode(strings, num_bos=1)
    except DeviceTokenizerError:
        return "does not load", 0
    return str(sum(ids == wanted for ids, wanted in zip(found, expected, strict=True))), seconds
