"""The ids, the pixels and the answers, against transformers' own processor and model."""

import pytest

import runner
from tests.exporter import tiny
from tests.images import support
from tests.images.support import noise, user

CHATS = [
    [user(noise(0), "What is this?")],
    [user("Compare ", noise(1, (20, 90)), " with", noise(2, (300, 40)), "")],
    [
        {"role": "system", "content": "Be brief."},
        user(noise(3, (5, 5)), "And this?"),
        {"role": "assistant", "content": "Noise."},
        user("Then", noise(4, (64, 33)), noise(3, (5, 5))),
    ],
    [{"role": "user", "content": "No picture at all"}],
]


def assert_same_answers(program, checkpoint, chats, runtime="auto", model_type="idefics3"):
    reference, processor = support.load_reference(checkpoint), support.make_processor(model_type)
    with runner.load(program, runtime=runtime, threads=1) as model:
        for messages in chats:
            inputs = support.reference_inputs(processor, messages)
            reply = model.chat(messages, max_tokens=8, ignore_eos=True, logprobs=0)
            assert reply.prompt_ids == inputs["input_ids"][0].tolist()
            assert reply.token_ids == support.reference_answer(reference, inputs, 8)
            first = reference(**inputs).logits[0, -1].log_softmax(0).max().item()
            assert reply.logprobs[0].logprob == pytest.approx(first, abs=1e-4)


@pytest.mark.parametrize("runtime", ["auto", "stock"])
def test_the_ids_and_the_greedy_answer_are_those_of_transformers(exact, checkpoint, runtime):
    assert_same_answers(exact, checkpoint, CHATS, runtime)


def test_smolvlm2_with_a_tied_head(tmp_path):
    checkpoint = support.make_checkpoint(tmp_path / "checkpoint", "smolvlm", tied=True)
    assert_same_answers(tiny.export(checkpoint, context=256), checkpoint, CHATS[:1], model_type="smolvlm")
