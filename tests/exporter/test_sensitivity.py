"""What `--calibrate` measures, against transformers."""

import numpy as np
import pytest
import torch

from runner.exporter.quantizing.calibration import MAX_SEQUENCES, SEQUENCE, long_sample
from runner.exporter.quantizing.precision import SMALL_MIXED_SHARE, choose_kinds
from runner.exporter.quantizing.sensitivity import ROUNDING_NOISE, measure_sensitivity
from runner.exporter.reading.checkpoint import open_checkpoint
from tests.exporter import families, tiny
from tests.support import PTE
from tokenizer import Tokenizer

IDS = np.random.default_rng(0).integers(tiny.VOCAB, size=(2, 96))


def divergence_from_noise(model, module):
    """The KL divergence that noise of 4-bit size in one matrix adds, measured with a tenth of it to stay linear."""
    weight, generator, total = model.get_submodule(module).weight, torch.Generator().manual_seed(0), 0
    with torch.no_grad():
        original, expected = weight.clone(), model(torch.tensor(IDS)).logits.double().log_softmax(-1)
        for _ in range(4):
            weight.add_(torch.randn(weight.shape, generator=generator) * original.std() * ROUNDING_NOISE**0.5 / 10)
            actual = model(torch.tensor(IDS)).logits.double().log_softmax(-1)
            total += (expected.exp() * (expected - actual)).sum(-1).mean().item()
            weight.copy_(original)
    return 100 * total / 4


@pytest.mark.parametrize("name", ["granite", "lfm2", "qwen3.5", "gemma4"])
def test_each_cost_is_what_noise_in_that_matrix_does_to_transformers(name, tmp_path):
    model_type, settings = families.CASES[name]
    folder, shares = tiny.make(tmp_path / "checkpoint", model_type, **settings), []
    costs, model = measure_sensitivity(open_checkpoint(folder), IDS, shares.append), tiny.load(folder)
    assert shares == sorted(shares) and shares[-1] == pytest.approx(1)
    first_layer = [module for module in costs if "layers.0." in module and "[" not in module]
    ratios = [costs[module] / divergence_from_noise(model, module) for module in first_layer]
    assert len(ratios) >= 4 and 0.7 < np.median(ratios) < 1.3 and 0.33 < min(ratios) < max(ratios) < 3


def test_the_costliest_matrices_for_their_size_get_eight_bits(llama):
    model = open_checkpoint(llama).model
    key, value = "model.layers.0.self_attn.k_proj", "model.layers.1.self_attn.v_proj"
    down = "model.layers.0.mlp.down_proj"
    assert 96 * 64 < SMALL_MIXED_SHARE * 2 * 36864 < (96 + 48) * 64  # room for two value matrices, or one of the MLP
    kinds = choose_kinds(model, "q4", {value: 1.0, down: 1.9, key: 0.1})
    assert [name for name, kind in kinds.items() if kind == "q8"] == [key, value, "lm_head"]


def test_the_users_chats_come_first_and_start_their_sequences():
    tokenizer = Tokenizer.from_file(PTE / "tokenizer.json")
    chat = [7] + [9] * 299
    few, many = (long_sample(tokenizer, tiny.VOCAB, [chat] * count) for count in (2, 1000))
    assert few[0].tolist() == (chat * 2)[:SEQUENCE]
    assert np.array_equal(few[1:], long_sample(tokenizer, tiny.VOCAB)[: len(few) - 1]) and len(few) > 7
    assert many.shape == (MAX_SEQUENCES, SEQUENCE) and (many[:, 0] == 7).all() and np.isin(many, chat).all()
