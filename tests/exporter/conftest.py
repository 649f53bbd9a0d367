import shutil

import pytest

from tests.exporter import tiny


@pytest.fixture(scope="session")
def pristine_llama(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("llama"), tie_word_embeddings=False)


@pytest.fixture
def llama(pristine_llama, tmp_path):
    """A checkpoint that the test may change."""
    return shutil.copytree(pristine_llama, tmp_path / "checkpoint")
