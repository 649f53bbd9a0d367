import os
import shutil
import subprocess

import pytest

from runner.cli import main
from runner.sources import checkpoint as checkpoints
from tests.sources.stand_in_hub import Hub
from tests.support import PTE


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_MAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LLAMA_MAIN_CACHE_LIMIT", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def checkpoint(tmp_path):
    """A tiny Llama that a test may change."""
    folder = tmp_path / "my modèle"
    folder.mkdir()
    for file in (PTE / "hf-llama").iterdir():
        shutil.copyfile(file, folder / file.name)
    return folder


@pytest.fixture
def files():
    """The same model, as the files of a repository."""
    return {file.name: file.read_bytes() for file in (PTE / "hf-llama").iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in Hub with an empty download cache, for this process and its children."""
    from huggingface_hub import constants

    server = Hub()
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    home = tmp_path / "hf"
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": home, "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    # The client read the environment when it was imported.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.stop()


@pytest.fixture
def exports(monkeypatch):
    """The folders that the real exporter has been run on."""
    calls, export = [], checkpoints.export_checkpoint

    def counted(folder, *args, **options):
        calls.append(folder)
        return export(folder, *args, **options)

    monkeypatch.setattr(checkpoints, "export_checkpoint", counted)
    return calls


@pytest.fixture
def cli(capfd):
    """Runs the command in this process."""

    def run(*args):
        status = 0
        try:
            main(list(map(str, args)))
        except SystemExit as ended:
            status = ended.code
        return subprocess.CompletedProcess(args, status, *capfd.readouterr())

    return run
