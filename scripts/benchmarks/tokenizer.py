"""Our tokenizer beside `tokenizers`, and `tiktoken` and `fastokens` if they are installed."""

import gettext
import importlib.util
import json
import os
import random
import statistics
import string
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import click

from tokenizer import Tokenizer, TokenizerError

OURS, REFERENCE = "llama-main", "tokenizers"
MEGABYTE = 1_000_000
_WORKER = Path(__file__).with_name("_tokenizer_worker.py")
_ONE_THREAD = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy would start idle threads, whose spinning counts as processor time
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "FASTOKENS_BPE_THREADS": "1",
}


class Sample(NamedTuple):
    load_seconds: float
    encode_seconds: float
    peak_megabytes: float
    ids_hash: float


def _first_bytes(parts: Iterable[str], size: int) -> str:
    """No paragraph comes twice: repeats would flatter a cache."""
    return "\n\n".join(dict.fromkeys(parts)).encode()[:size].decode(errors="ignore")


def _prose_and_code(size: int) -> str:
    """Python's reference manual (about 0.3 MB), then modules of its library."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    random.Random(0).shuffle(modules)
    texts = [*topics.values(), *(path.read_text("utf-8", "ignore") for path in modules[: size // 5000])]
    return _first_bytes((paragraph for text in texts for paragraph in text.split("\n\n")), size)


def _chinese() -> str:
    """The system's translated messages."""
    messages: list[str] = []
    for path in sorted(Path("/usr/share/locale/zh_CN/LC_MESSAGES").glob("*.mo")):
        with path.open("rb") as file:
            messages += gettext.GNUTranslations(file)._catalog.values()  # type: ignore[attr-defined]
    return _first_bytes((message for message in messages if len(message.encode()) > 2 * len(message)), MEGABYTE)


class _Bench:
    def __init__(self, path: Path, scratch: Path, rounds: int) -> None:
        self._path, self._scratch, self._rounds = path, scratch, rounds
        self._cache = scratch / "cache"
        # An installed package has its bytecode; a checkout may not. One untimed run of each engine writes it.
        bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
        self._environment = os.environ | _ONE_THREAD | bytecode
        for engine in (OURS, REFERENCE):
            self._sample(engine, Path(os.devnull), self._cache)

    def _sample(self, engine: str, text_file: Path, cache: Path) -> Sample:
        arguments = [sys.executable, "-P", str(_WORKER), engine, str(self._path), str(text_file), str(cache)]
        done = subprocess.run(arguments, capture_output=True, text=True, env=self._environment)
        if done.returncode:
            raise click.ClickException(f"{engine} failed on {self._path}: {done.stderr.strip()[-200:]}")
        return Sample(*map(float, done.stdout.split()[-4:]))

    def medians(self, engines: list[str], text: str, cached: bool = True) -> dict[str, Sample]:
        """The engines take turns, in the other order every other round."""
        text_file = self._scratch / "text"
        text_file.write_bytes(text.encode())
        samples: dict[str, list[Sample]] = {engine: [] for engine in engines}
        for index in range(self._rounds):
            for engine in engines[:: (-1) ** index]:
                cache = self._cache if cached else Path(tempfile.mkdtemp(dir=self._scratch))
                samples[engine].append(self._sample(engine, text_file, cache))
        medians = {name: Sample(*map(statistics.median, zip(*rows, strict=True))) for name, rows in samples.items()}
        if REFERENCE in medians and medians[OURS].ids_hash != medians[REFERENCE].ids_hash:
            raise click.ClickException(f"our ids differ from the reference's with {self._path}")
        return medians

    def loading(self, prompt: str) -> None:
        first = self.medians([OURS, REFERENCE], "", cached=False)
        _report("first load", "s", {engine: sample.load_seconds for engine, sample in first.items()})
        later = self.medians([OURS, REFERENCE], prompt)
        _report(
            "later load + 2,000 tokens", "s", {name: s.load_seconds + s.encode_seconds for name, s in later.items()}
        )
        _report("  its peak memory", "MB", {engine: sample.peak_megabytes for engine, sample in later.items()})

    def encoding(self, label: str, text: str) -> None:
        engines = [OURS, REFERENCE, "tokenizers, no offsets", "fastokens"]
        if "Regex" in json.dumps(json.loads(self._path.read_bytes()).get("pre_tokenizer")):
            engines.append("tiktoken")
        found = self.medians([e for e in engines if e == OURS or importlib.util.find_spec(e.split(",")[0])], text)
        wrong = {engine for engine, sample in found.items() if sample.ids_hash != found[OURS].ids_hash}
        seconds = {name + " (other ids)" * (name in wrong): sample.encode_seconds for name, sample in found.items()}
        _report(f"{label}, {len(text.encode()) / MEGABYTE:.2f} MB", "s", seconds)

    def scaling(self) -> None:
        size = 10 * MEGABYTE
        word = "".join(random.Random(0).choices(string.ascii_lowercase, k=size))
        for label, text in {"prose and code": _prose_and_code(size), "one word": word, "spaces": " " * size}.items():
            small, large = (self.medians([OURS], part)[OURS].encode_seconds for part in (text[: len(text) // 10], text))
            click.echo(f"  {label:28} 1 MB {small:.2f} s | 10 MB {large:.2f} s ({large / small:.1f}x)")


def _report(label: str, unit: str, figures: dict[str, float]) -> None:
    ours = figures.pop(OURS)
    peers = [f"{name} {value:.3g} {unit} ({ours / value:.2f}x)" for name, value in figures.items()]
    click.echo(" | ".join([f"  {label:28} {ours:.3g} {unit}", *peers]))


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("paths", metavar="TOKENIZER_JSON...", nargs=-1, required=True, type=_FILE)
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
@click.option("--text", type=_FILE, help="Use this in place of Python's manual and library.")
@click.option("--chinese", type=_FILE, help="Use this in place of the system's translated messages.")
@click.option("--scaling", is_flag=True, help="Compare 10 MB with 1 MB instead.")
def command(paths: tuple[Path, ...], rounds: int, text: Path | None, chinese: Path | None, scaling: bool) -> None:
    """Time loading and encoding. Each sample is a new process on one thread; loading includes the imports."""
    texts = {
        "prose and code": text.read_text("utf-8-sig") if text else _prose_and_code(MEGABYTE),
        "Chinese": chinese.read_text("utf-8-sig") if chinese else _chinese(),
    }
    click.echo(f"Processor time, the median of {rounds}. Ours comes first; in brackets, ours divided by the peer's.")
    for path in paths:
        click.echo(path)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                tokenizer = Tokenizer.from_file(path)
            except TokenizerError as error:
                raise click.ClickException(str(error)) from error
            bench = _Bench(path, Path(scratch), rounds)
            if scaling:
                bench.scaling()
                continue
            bench.loading(tokenizer.decode(tokenizer.encode(texts["prose and code"][:50_000])[:2000]))
            for label in filter(texts.__getitem__, texts):
                bench.encoding(label, texts[label])
