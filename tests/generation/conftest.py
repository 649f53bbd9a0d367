import json
import shutil

import pytest

from tests.support import PTE


@pytest.fixture
def own_kernels(monkeypatch):
    monkeypatch.setenv("LLAMA_MAIN_KERNELS", "own")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Trained, they say, for 1,024 tokens. The Gemma has a window of 16 in one layer."""
    found = {}
    for family in ("llama", "gemma3"):
        found[family] = folder = shutil.copytree(PTE / f"hf-{family}", tmp_path_factory.mktemp(family) / "model")
        config = json.loads((folder / "config.json").read_bytes()) | {"max_position_embeddings": 1024}
        (folder / "config.json").write_text(json.dumps(config))
    return found
