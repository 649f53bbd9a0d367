import pytest

import runner
from tests.exporter import tiny
from tests.images import support


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return support.make_checkpoint(tmp_path_factory.mktemp("smolvlm") / "checkpoint")


@pytest.fixture(scope="session")
def exact(checkpoint):
    return tiny.export(checkpoint, "fp32", context=256)


@pytest.fixture(scope="session")
def quantized(checkpoint):
    return tiny.export(checkpoint, "q8", quant="q8", context=512)


@pytest.fixture
def model(quantized):
    with runner.load(quantized, threads=1) as loaded:
        yield loaded
