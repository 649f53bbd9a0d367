import io
import os
import random
import signal
import subprocess
import sys

import pytest

from runner.cli import main
from tests.support import SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's own cache."""
    os.environ["LLAMA_MAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell starts a background job with SIGINT ignored, and every command that a test runs would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=range(int(os.environ.get("FUZZ_SEEDS", 1))), ids="fuzz{}".format)
def rng(request):
    """A fuzz test's random numbers, the same in every run. `FUZZ_SEEDS=50 pytest -k fuzz` runs each with 50 seeds."""
    return random.Random(request.param)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"the real tokenizer files are not in {SHARED}")
    return SHARED


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process. Any notice about the runtime is left out of its stderr."""

    def run(*args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            main(list(map(str, args)))
            status = 0
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        err = "".join(line for line in err.splitlines(True) if "stock" not in line)
        return subprocess.CompletedProcess(args, status, out, err)

    return run
