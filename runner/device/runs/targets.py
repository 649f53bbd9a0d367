"""Where a validation runs: a llama_main on this machine, or (android.py) on a phone."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from runner.device.runs.llama_main_output import Output, RunFailure, read_output
from runner.errors import InputError
from runner.validation.subject import Prompt, Subject

# Older binaries have no --prompt_file, so it is kept for a prompt near Linux's limit on one argument.
LONGEST_ARGUMENT_BYTES = 100_000


class Target(Protocol):
    name: str

    def run(self, subject: Subject, prompt: Prompt, max_tokens: int) -> Output:
        """One greedy generation. Raises RunFailure if only this run is lost."""


@dataclass(frozen=True)
class Paths:
    """Where the binary finds its files."""

    model: str
    tokenizer: str
    data: Sequence[str]
    prompt_file: str


def llama_main_flags(subject: Subject, paths: Paths, prompt: Prompt, max_tokens: int) -> list[str]:
    """The same on every target, so that their answers can be compared."""
    if "\0" in prompt.text:
        raise InputError("The prompt holds a NUL character, which no llama_main can be given. Remove it.")
    fits = len(prompt.text.encode()) <= LONGEST_ARGUMENT_BYTES
    flags = {
        "model_path": paths.model,
        "tokenizer_path": paths.tokenizer,
        "data_paths": ",".join(paths.data) or None,
        "method_name": subject.method,
        "cpu_threads": subject.threads,
        "temperature": 0,
        "num_bos": prompt.num_bos,
        "max_new_tokens": max_tokens,
        "prompt": prompt.text if fits else None,
        "prompt_file": None if fits else paths.prompt_file,
    }
    return [f"--{name}={value}" for name, value in flags.items() if value is not None]


class Desktop:
    """llama-main itself, or with `binary` any llama_main, which is given the tokenizer that a phone would get."""

    def __init__(self, binary: Sequence[str] | None, timeout: float, name: str) -> None:
        self._binary, self._timeout, self.name = binary, timeout, name

    def run(self, subject: Subject, prompt: Prompt, max_tokens: int) -> Output:
        tokenizer = subject.vocabulary.device_path if self._binary else subject.tokenizer_path
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(prompt.text.encode())
            paths = Paths(str(subject.program.path), str(tokenizer), list(map(str, subject.data_paths)), file.name)
            flags = llama_main_flags(subject, paths, prompt, max_tokens)
            # As UTF-8 whatever the locale.
            arguments = [flag.encode(errors="surrogateescape") for flag in flags]
            command = self._binary or [sys.executable, "-m", "runner"]
            try:
                done = subprocess.run(
                    [*command, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=self._timeout
                )
            except subprocess.TimeoutExpired:
                raise too_slow(self._timeout) from None
            except OSError as error:
                raise RunFailure(f"{self.name} cannot be run: {error.strerror}. Build it for this machine") from None
        return read_output(prompt.text, done.returncode, done.stdout, done.stderr)


def too_slow(timeout: float) -> RunFailure:
    return RunFailure(f"it did not finish in {timeout:g} s. Raise --timeout, or ask for fewer tokens")
