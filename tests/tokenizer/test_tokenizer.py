"""The public class, on a small tokenizer in Llama 2's style."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

from tests.tokenizer import generators
from tests.tokenizer.oracle import save_and_load_both, streamed
from tokenizer import TokenizerError


def build(normalized=False):
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocab = {token: index for index, token in enumerate(tokens)}
    built = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a"), ("a", "b")], unk_token="<unk>", byte_fallback=True))
    built.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    built.decoder = decoders.Sequence(steps)
    built.add_special_tokens([AddedToken("</s>", normalized=normalized)])
    built.add_tokens([AddedToken("<think>", normalized=False)])
    return built


@pytest.fixture
def tok(tmp_path):
    return save_and_load_both(build().to_str(), tmp_path)[0]


def test_a_pickled_copy_needs_none_of_the_files(tok):
    text, data = "a ab é</s><think>", pickle.dumps(tok)
    tok.path.unlink()
    copy = pickle.loads(data)
    assert copy.encode(text) == build().encode(text).ids and copy.decode(copy.encode(text)) == tok.decode(
        tok.encode(text)
    )
    assert (copy.stop_ids, copy.path) == (tok.stop_ids, tok.path)


def test_ids_may_be_numpys_smallest(tok):
    ids = tok.encode("é")[1:]
    assert tok.decode(np.array(ids, np.uint8)) == "é"


def test_a_stream_does_not_repeat_the_end_of_its_prompt(tok):
    assert streamed(tok, tok.encode("a"), prompt=tok.encode("b\n🦜")) == [" a", ""]


def test_a_stream_finishes_a_character_that_its_prompt_began(tok):
    ids = tok.encode("a🦜")
    assert "".join(streamed(tok, ids[-2:], prompt=ids[:-2])) == "🦜"


def test_a_stream_that_ends_in_half_a_character(tok):
    assert streamed(tok, tok.encode("a🦜")[:-1]) == ["a", "", "", "", "\ufffd" * 3]


def test_a_stream_after_any_prompt_gives_what_decoding_adds(tok):
    rng = random.Random(0)
    for _ in range(300):
        prompt = tok.encode(generators.text(rng, longest=3).replace("\ufffd", ""))
        ids = tok.encode(generators.text(rng))[rng.randint(0, 1) :]
        assert tok.decode(prompt) + "".join(streamed(tok, ids, prompt)) == tok.decode(prompt + ids)


@pytest.mark.parametrize("normalized", [False, True])
def test_parts(normalized, tmp_path):
    ours, reference = save_and_load_both(build(normalized).to_str(), tmp_path)
    end, think = ours.special_tokens["</s>"], ours.added_tokens["<think>"]
    assert ours.encode_parts([("ba", True), ("b ", False), ("</s>", True)]) == reference.encode("bab </s>").ids
    ids = ours.encode_parts([("<think>a ", True), ("</s> <think> <", False), ("/s> </s>", True)])
    assert (ids.count(end), ids.count(think), ids[0], ids[-1]) == (1, 1, think, end)


def test_truncation_padding_and_dropout_are_ignored(tok, tmp_path):
    built = build()
    built.enable_truncation(2)
    built.enable_padding(length=50)
    built.model.dropout = 0.9
    assert save_and_load_both(built.to_str(), tmp_path)[0].encode("a bab a a") == tok.encode("a bab a a")


def test_ids_without_a_token(tok):
    assert (tok.decode([-1, 10**9]), tok.token_bytes(tok.vocab_size), tok.id_to_token(-1)) == ("", b"", None)


def test_text_that_is_not_unicode(tok):
    with pytest.raises(TokenizerError, match="character 1 is half a surrogate pair"):
        tok.encode("a\udc80")
    with pytest.raises(TypeError, match="not bytes"):
        tok.encode(b"a")


def test_threads_share_a_bounded_word_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenizer.encoder.MAX_CACHED_WORDS", 20)
    ours, reference = save_and_load_both(build().to_str(), tmp_path)
    rng = random.Random(0)
    texts = [generators.text(rng, longest=60) for _ in range(400)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ours.encode, texts)) == [reference.encode(text).ids for text in texts]
    assert len(ours._encoder._cache) <= 4 * 20
