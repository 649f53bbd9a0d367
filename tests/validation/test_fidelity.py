from contextlib import closing

import pytest
import torch

from runner.errors import InputError, ModelError
from runner.generation import Engine
from runner.validation.fidelity import SAMPLE, cut_windows, measure_fidelity
from tests.exporter import tiny

TEXT = SAMPLE.read_text(encoding="utf-8")[:150]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("fidelity") / "checkpoint")


@pytest.fixture(scope="module")
def engine(checkpoint):
    path = tiny.export(checkpoint, quant="q4")
    with closing(Engine.open(path, path.parent)) as engine:
        yield engine


def test_the_figures_are_those_that_torch_gives(checkpoint, tmp_path):
    other = tiny.make(tmp_path / "other", rms_norm_eps=3e-3)
    path = tiny.export(other)
    with closing(Engine.open(path, path.parent)) as engine:
        ids, result = engine.tokenizer.encode(TEXT), measure_fidelity(engine, checkpoint, TEXT)
    half = len(ids) // 2
    p, q = (torch.tensor(tiny.logits_of(tiny.load(f), ids))[half:-1].log_softmax(-1) for f in (checkpoint, other))
    targets, functional = torch.tensor(ids[half + 1 :]), torch.nn.functional
    assert result.tokens == len(targets)
    assert result.mean_kl == pytest.approx(
        functional.kl_div(q, p, reduction="batchmean", log_target=True).item(), rel=1e-2
    )
    assert result.perplexity == pytest.approx(functional.nll_loss(q, targets).exp().item(), rel=1e-3)
    assert result.reference_perplexity == pytest.approx(functional.nll_loss(p, targets).exp().item(), rel=1e-3)
    assert 1 > result.top1_agreement == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item())


def test_the_sample_is_cut_to_fit_a_short_context(checkpoint, engine):
    result = measure_fidelity(engine, checkpoint)
    assert result.tokens > 5 * engine.context
    assert 0.001 < result.mean_kl < 0.1


def test_every_window_opens_with_bos_and_a_stub_is_dropped():
    assert cut_windows(list(range(1, 10)), 5, [0]) == [[0, 1, 2, 3, 4], [0, 5, 6, 7, 8]]


def test_refusals(checkpoint, engine, tmp_path):
    with pytest.raises(InputError, match="too few"):
        measure_fidelity(engine, checkpoint, "a")
    with pytest.raises(ModelError, match="not an fp32 reference"):
        measure_fidelity(engine, engine.folder, TEXT)
    with pytest.raises(ModelError, match="600 tokens"):
        measure_fidelity(engine, tiny.make(tmp_path / "larger", vocab_size=600), TEXT)
