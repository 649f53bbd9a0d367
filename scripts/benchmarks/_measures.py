"""Each measure runs its rivals in turn, round after round, and yields rows of raw samples."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from runner.sources import resolve

from ._drivers import Driver, LlamaMain, Sampler, Test

OURS, LLAMA_CPP, STOCK = "llama-main", "llama.cpp", "stock"
LONG_CONTEXT = 8192


@dataclass
class Row:
    """One line of the results. All of a row's samples come from one interleaved run; ours come first."""

    measure: str
    model: str
    samples: dict[str, list[float]]
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    rounds: int
    threads: int
    quant: str
    context: int
    prompt_tokens: int
    new_tokens: int
    depth: int
    depth_tokens: int


@dataclass(frozen=True)
class Subject:
    """A model in each engine. `name` is what we export it from; a file from another exporter has none."""

    label: str
    name: str | None
    ours: LlamaMain
    peers: dict[str, Driver]
    stock_file: str  # whose export the stock runner has

    @property
    def drivers(self) -> dict[str, Driver]:
        return {OURS: self.ours, **self.peers}

    def row(self, measure: str, samples: dict[str, list[float]], **details: Any) -> Row:
        stock = {"stock_file": self.stock_file} if STOCK in samples else {}
        return Row(measure if self.name else f"foreign_{measure}", self.label, samples, details | stock)


def interleave(samplers: Mapping[str, Sampler], rounds: int) -> dict[str, list[float]]:
    """Every other round goes backwards, so that a machine that drifts favours nobody."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for number in range(rounds):
        for name in reversed(samples) if number % 2 else samples:
            samples[name].append(samplers[name]())
    return samples


def _rates(subject: Subject, test: Test, rounds: int) -> dict[str, list[float]]:
    with ExitStack() as stack:
        samplers = {name: stack.enter_context(each.sampler(test, rounds)) for name, each in subject.drivers.items()}
        return interleave(samplers, rounds)


def _memory(subject: Subject, measure: str, tokens: int) -> Iterator[Row]:
    peaks = {name: [peak / 1e6] for name, driver in subject.drivers.items() if (peak := driver.peak_bytes())}
    if subject.name and OURS in peaks:
        yield subject.row(measure, peaks, tokens=tokens)


def _prefill(subject: Subject, settings: Settings) -> Iterator[Row]:
    tokens = settings.prompt_tokens
    sizes = {name: driver.program.stat().st_size for name, driver in subject.drivers.items()}
    samples = _rates(subject, Test(prompt=tokens), settings.rounds)
    yield subject.row("prefill", samples, tokens=tokens, file_bytes=sizes)
    yield from _memory(subject, "memory", tokens)


def _decode(subject: Subject, settings: Settings) -> Iterator[Row]:
    samples = _rates(subject, Test(new=settings.new_tokens), settings.rounds)
    yield subject.row("decode", samples, tokens=settings.new_tokens, step_bytes=subject.ours.worker.ask("step_bytes"))


def _depth(subject: Subject, settings: Settings) -> Iterator[Row]:
    samples = _rates(subject, Test(new=settings.depth_tokens, depth=settings.depth), settings.rounds)
    yield subject.row("depth", samples, tokens=settings.depth_tokens, depth=settings.depth)
    yield from _memory(subject, "deep_memory", settings.depth + settings.depth_tokens)


def _start(subject: Subject, settings: Settings) -> Iterator[Row]:
    for name, driver in subject.drivers.items():
        # Warm the file caches. Stock takes so long that an earlier load of the same files has to do.
        if name != STOCK or "worker" not in vars(driver):
            driver.start_seconds()
    samplers = {name: driver.start_seconds for name, driver in subject.drivers.items()}
    yield subject.row("start", interleave(samplers, settings.rounds), large=subject.ours.program.stat().st_size > 1e9)


def _speculation(subject: Subject, settings: Settings) -> Iterator[Row]:
    def reply(prompt: str, speculate: bool, texts: set[tuple[int, ...]]) -> float:
        answer = subject.ours.worker.ask("reply", prompt, settings.new_tokens, speculate)
        texts.add(tuple(answer["ids"]))
        return answer["rate"]

    for prompt in ("quote", "other"):
        # Loads the method that checks guesses, and lets every timed reply start from the same cached prompt.
        subject.ours.worker.ask("reply", prompt, 4, True)
        texts: set[tuple[int, ...]] = set()
        samplers = {OURS: partial(reply, prompt, True, texts), "plain": partial(reply, prompt, False, texts)}
        samples = interleave(samplers, settings.rounds)
        yield subject.row(f"speculation_{prompt}", samples, tokens=settings.new_tokens, same_text=len(texts) == 1)


def _python(subject: Subject, settings: Settings) -> Iterator[Row]:
    sampler = partial(subject.ours.worker.ask, "python_share", settings.new_tokens)
    yield subject.row("python", interleave({OURS: sampler}, settings.rounds))


def _context(subject: Subject, settings: Settings) -> Iterator[Row]:
    assert subject.name
    peaks = {}
    for name, context in ((OURS, LONG_CONTEXT), ("short", settings.context)):
        files = resolve(subject.name, quant=settings.quant, context=context)
        with closing(LlamaMain(files, settings.threads)) as driver:
            if not (peak := driver.peak_bytes()):
                return
            peaks[name] = [peak / 1e6]
    yield subject.row("context", peaks, long=LONG_CONTEXT, short=settings.context)


# In this order, because a process's peak memory only rises.
MEASURES: dict[str, Callable[[Subject, Settings], Iterator[Row]]] = {
    "prefill": _prefill,
    "decode": _decode,
    "depth": _depth,
    "start": _start,
    "speculation": _speculation,
    "python": _python,
    "context": _context,
}
