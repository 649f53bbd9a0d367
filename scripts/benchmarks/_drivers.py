"""One driver for each engine. Each keeps its model in another process, which is idle while a rival is timed."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import click

from runner.sources import ModelFiles
from runner.validation.bench import peak_memory

START_PROMPT, START_TOKENS = "Once upon a time", 4
LARGE_FILE_BYTES = 10**9
Sampler = Callable[[], float]


@dataclass(frozen=True)
class Test:
    """A prefill of `prompt` tokens; or with no prompt, `new` steps after `depth` tokens."""

    prompt: int = 0
    new: int = 0
    depth: int = 0


class Child:
    """A process whose log is shown only if it fails."""

    def __init__(self, *command: object) -> None:
        words = list(map(str, command))
        self._name = " ".join(words)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # An installed package has its bytecode. A checkout that may not write it would compile at every start.
        env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        pipe = subprocess.PIPE
        self.process: Any = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=self._log, env=env)

    def read_json(self) -> Any:
        return json.loads(self._expect(self.process.stdout.readline()))

    def ask(self, *request: object) -> Any:
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        return self.read_json()

    def wait_for_output(self) -> None:
        self.process.stdin.close()
        self._expect(self.process.stdout.read(1))

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self._log):
            stream.close()

    def _expect(self, output: bytes) -> bytes:
        if not output:
            status, last_lines = self.process.wait(), "\n".join(self.log().splitlines()[-8:])
            raise click.ClickException(f"`{self._name}` ended with status {status}:\n{last_lines}")
        return output


class _Hosted:
    """An engine that _worker.py can hold. The model is loaded when first needed, and then kept."""

    engine: str

    def __init__(self, program: Path, tokenizer: Path, threads: int) -> None:
        self.program, self._tokenizer, self._threads = program, tokenizer, threads

    def _spawn(self) -> Child:
        # -P, or this folder's tokenizer.py would hide the package.
        script = Path(__file__).with_name("_worker.py")
        return Child(sys.executable, "-P", script, self.engine, self.program, self._tokenizer, self._threads)

    @cached_property
    def worker(self) -> Child:
        child = self._spawn()
        child.ask("warm_up")
        return child

    @contextmanager
    def sampler(self, test: Test, rounds: int) -> Iterator[Sampler]:
        request = ("prefill", test.prompt) if test.prompt else ("decode", test.new, test.depth)
        worker = self.worker
        yield lambda: worker.ask(*request)

    def peak_bytes(self) -> int | None:
        return peak_memory(self.worker.process.pid)

    def close(self) -> None:
        if "worker" in vars(self):
            vars(self).pop("worker").close()


class LlamaMain(_Hosted):
    engine = "native"

    def __init__(self, files: ModelFiles, threads: int, model_args: Sequence[object] = ()) -> None:
        super().__init__(files.program, files.folder, threads)
        self._model_args = model_args or [files.program, "--tokenizer", files.folder]

    def start_seconds(self) -> float:
        """The command that a user types, until its first byte of text."""
        flags = ["--raw", "--temperature", 0, "--runtime", "native", "--threads", self._threads]
        started = perf_counter()
        with closing(Child(sys.executable, "-m", "runner", "run", *self._model_args, START_PROMPT, *flags)) as child:
            child.wait_for_output()
            return perf_counter() - started


class Stock(_Hosted):
    engine = "stock"

    def start_seconds(self) -> float:
        started = perf_counter()
        with closing(self._spawn()) as child:
            child.ask("first_token", START_PROMPT)
            return perf_counter() - started


class LlamaCpp:
    """llama-bench. One process runs all the rounds of a test, so that it prefills a depth once and restores it."""

    def __init__(self, binary: Path, program: Path, threads: int) -> None:
        self.program = program
        self._command = [binary, "-m", program, "-t", threads, "-r", 1, "-o", "jsonl"]
        self._peak: int | None = None

    @contextmanager
    def sampler(self, test: Test, rounds: int) -> Iterator[Sampler]:
        # Its own warm-up is the whole prompt again, each round. On a large model a short one is as good, for the
        # cost of touching fresh buffers is lost in so long a prefill.
        short_warm_up = bool(test.prompt) and self.program.stat().st_size > LARGE_FILE_BYTES
        # One round more than is used keeps the process alive, to be asked for its memory.
        sizes = ",".join(map(str, [32] * short_warm_up + [test.prompt or test.new] * (rounds + 1)))
        flags = ["-p", sizes, "-n", 0] if test.prompt else ["-p", 0, "-n", sizes, "-d", test.depth]
        # It is paused in the delay before its next round, so never while its clock runs.
        flags += ["--delay", 1, "--verbose"] + ["--no-warmup"] * short_warm_up
        running: list[Child] = []

        def sample() -> float:
            if running:
                running[0].process.send_signal(signal.SIGCONT)
            else:
                running.append(Child(*self._command, *flags))
                if short_warm_up:
                    running[0].read_json()
            rate = running[0].read_json()["avg_ts"]
            self._peak = peak_memory(running[0].process.pid)
            running[0].process.send_signal(signal.SIGSTOP)
            return rate

        try:
            yield sample
            if test.depth:
                self._leave_out_saved_cache(running[0].log())
        finally:
            for child in running:
                child.close()

    def _leave_out_saved_cache(self, log: str) -> None:
        """The copy of the cache that llama-bench restores from is no part of what llama.cpp needs."""
        found = re.search(r"llama_kv_cache: size = +([\d.]+) MiB", log)
        self._peak = self._peak - round(float(found[1]) * 2**20) if found and self._peak else None

    def peak_bytes(self) -> int | None:
        return self._peak

    def start_seconds(self) -> float:
        started = perf_counter()
        with closing(Child(*self._command, "-p", START_TOKENS, "-n", 0, "--no-warmup")) as child:
            child.wait_for_output()
            return perf_counter() - started

    def close(self) -> None:
        """No process outlasts its test."""


Driver = LlamaMain | Stock | LlamaCpp
