"""Comparisons with the reference, shared by the tests and the long run."""

import tokenizers

from tests.tokenizer import generators
from tokenizer import Tokenizer


def load_both(path):
    reference = tokenizers.Tokenizer.from_file(str(path))
    reference.no_truncation()
    reference.no_padding()
    return Tokenizer.from_file(path), reference


def save_and_load_both(source, folder):
    path = folder / "tokenizer.json"
    path.write_text(source, encoding="utf-8")
    return load_both(path)


def unless_it_panics(call, *args, **options):
    """The reference's answer, or None where it has none (a Strip decoder on a short token, for one)."""
    try:
        return call(*args, **options)
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        return None


def assert_same(ours, reference, text, special=True):
    if (expected := unless_it_panics(reference.encode, text, add_special_tokens=special)) is not None:
        assert ours.encode(text, special) == expected.ids, ascii(text)
        assert_same_text(ours, reference, expected.ids, skip=not special)


def assert_same_text(ours, reference, ids, skip):
    if ids and (expected := unless_it_panics(reference.decode, ids, skip_special_tokens=skip)) is not None:
        assert ours.decode(ids, skip) == expected, ids


def streamed(tokenizer, ids, prompt=(), skip=True):
    stream = tokenizer.stream_decoder(prompt, skip)
    return [*map(stream.push, ids), stream.flush()]


def check_random_pipeline(rng, folder, texts):
    ours, reference = save_and_load_both(generators.pipeline(rng), folder)
    assert ours.vocab_size == reference.get_vocab_size()
    for _ in range(texts):
        text, flag = generators.text(rng), rng.random() < 0.5
        assert_same(ours, reference, text, flag)
        ids = [rng.randrange(ours.vocab_size + 2) for _ in range(rng.randint(1, 8))]
        assert_same_text(ours, reference, ids, flag)
        assert "".join(streamed(ours, ids, skip=flag)) == ours.decode(ids, flag), ids
    reference.encode_special_tokens = True
    text = generators.text(rng, ["<s>", "</s>", "[X]"])
    if (expected := unless_it_panics(reference.encode, text)) is not None:
        assert ours.encode(text, parse_special_tokens=False) == expected.ids, ascii(text)


def check_pattern(pattern, texts, folder, behavior="Isolated"):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}
    ours, reference = save_and_load_both(generators.spelling_out(pre_tokenizer=split), folder)
    for text in texts:
        if (expected := unless_it_panics(reference.encode, text)) is not None:
            assert ours.encode(text) == expected.ids, (pattern, ascii(text))
