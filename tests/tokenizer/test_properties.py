"""Random pipelines, patterns and texts against the reference."""

import json
import random
from array import array

import pytest
import tokenizers

from tests.tokenizer import generators, oracle


@pytest.mark.parametrize("batch", range(4))
def test_random_pipelines(batch, tmp_path):
    for seed in range(40):
        oracle.check_random_pipeline(random.Random(f"{batch} {seed}"), tmp_path, texts=20)


def test_random_patterns(tmp_path):
    for seed in range(80):
        rng = random.Random(seed)
        texts = [generators.text(rng, longest=6) for _ in range(10)]
        oracle.check_pattern(generators.expression(rng), texts, tmp_path, rng.choice(["Isolated", "MergedWithNext"]))


POSIX = ["alnum", "alpha", "ascii", "blank", "cntrl", "digit", "graph", "lower", "print", "punct", "upper", "word"]
SYNTAX = [
    *[r"\p{N}{1,3}+", r"\d++4", r"a{,2}", r"a{,}", r"a{2}?b", r"a{3,1}a", r"a{", r"a**", r"^", r"$", r"\n^", r"a\Z"],
    *[
        r"a(?i)b|c",
        r"(?i)ss",
        r"(?i)ß",
        r"(?i)\p{Lu}",
        r"(?i)[^a]",
        r"(?i:a(?-i:b))",
        r"(?m).+",
        r"(?i)[h-j]",
        r"(?i)İ",
    ],
    *[
        "(?x) a b # c\n | \\  ",
        r"a(?#note)+",
        r"(?<x>.)\k<x>",
        r"(\((?:[^()]|\g<1>)*\))",
        r"a\Kb",
        r"\G.",
        r"(?i)[^a-z]",
        r"(?i)fi|[ß]",
    ],
    *[r"[]a]", r"[^]a]", r"[a-]", r"[--/]", r"[\w-]", r"[a[0-9]]", r"[a-z&&[^b]]", r"[\b\e]", r"[+--]"],
    *[r"\x41|\u00e9|\x{1F99C}", r"\xE4\xB8\xAD", r"\101|\0", r"\cI", r"\/\<", r"\pL", r"[a||b~~]", r"\N\O"],
    *[
        r"\p{Hiragana}|\p{Han}",
        r"\p{Letter}+",
        r"\p{ L u }",
        r"\p{ExtPict}",
        r"\p{Alnum}",
        r"\p{Any}",
        r"\p{In_Basic_Latin}",
    ],
    *[rf"[[:{name}:]]+" for name in POSIX],
    *[r"\p{Punct}", r"\p{Cn}", r"\w+", r"[\w]+", r"\h+", r"(?<=a|bc).", r"\p{LC}", r"\p{Inherited}", r"\p{Common}"],
]


@pytest.mark.parametrize("pattern", SYNTAX)
def test_oniguruma_syntax(pattern, tmp_path):
    texts = ["".join(generators.AWKWARD), "aaaab aBc C\nab\n", "1234567 (a(b)c) a{,} a{ ss SS pL A/<]+,-|~\b\x1b iI中é"]
    oracle.check_pattern(pattern, texts, tmp_path, "MergedWithPrevious")


@pytest.mark.parametrize("kind", ["NFC", "NFD", "NFKC", "NFKD", "Lowercase"])
def test_normalizers_know_only_the_references_unicode(kind, tmp_path):
    ours, reference = oracle.save_and_load_both(generators.spelling_out(normalizer={"type": kind}), tmp_path)
    marks = "\u0345\u0301\u0f73\u0323\uff9e\u0334" * 40
    for text in ["ΟΔΟΣ ㋿ \ua7cb\ua7ce", "a\u1dfa\u0334\u0301", "\U00011935\U00011930", f"ạ{marks}\u1dfa{marks}"]:
        assert ours.encode(text) == reference.encode(text).ids


def test_long_words_and_many_words(tmp_path):
    """These take the other two ways to merge: by windows, and in bulk."""
    tried = 0
    for seed in range(16):
        rng = random.Random(seed)
        built = tokenizers.Tokenizer(generators.model(rng))
        if isinstance(built.model, tokenizers.models.BPE):
            built.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
            ours, reference = oracle.save_and_load_both(built.to_str(), tmp_path)
            lengths = [3000, *(rng.randint(1, 70) for _ in range(900))]
            text = " ".join("".join(rng.choices("aaaabbc▁🦜", k=length)) for length in lengths) + " " + "a" * 999
            assert ours.encode(text) == reference.encode(text).ids
            tried += 1
    assert tried > 4


OLD_SPELLINGS = {
    "normalizer": [
        {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True},
        {"normalizers": [{"strip_left": True, "strip_right": False}, {"prepend": "x"}]},
        {"pattern": {"String": "a"}, "content": "b"},
    ],
    "pre_tokenizer": [
        {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True, "str_rep": "▁"},
        {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True},
        {"type": "Punctuation"},
        {"type": "FixedLength"},
        {"type": "Split", "pattern": {"String": ""}, "behavior": "Isolated", "invert": False},
    ],
    "post_processor": [{"sep": ["s", 1], "cls": ["c", 2]}],
    "decoder": [{"suffix": "0>"}, {"prefix": "<0", "cleanup": True}, {"content": "<", "start": 1, "stop": 0}],
}


@pytest.mark.parametrize(("stage", "settings"), [(key, s) for key, found in OLD_SPELLINGS.items() for s in found])
def test_old_spellings(stage, settings, tmp_path):
    ours, reference = oracle.save_and_load_both(generators.spelling_out(**{stage: settings}), tmp_path)
    assert ours.encode(" É a, 中b ") == (ids := reference.encode(" É a, 中b ").ids)
    assert ours.decode(ids) == reference.decode(ids)


def test_ids_with_gaps_and_repeated_merges(tmp_path):
    vocab = {"c": 9, "a": 5, "b": 0, "ab": 70, "bc": 3}
    model = {"vocab": vocab, "merges": ["#version: 0.2", "a b", "b c", "a b"], "ignore_merges": True}
    ours, reference = oracle.save_and_load_both(json.dumps({"model": model}), tmp_path)
    for text in ("abc", "ab", "cab"):
        oracle.assert_same(ours, reference, text)
    assert (ours.vocab_size, ours.id_to_token(1), ours.token_to_id("ab")) == (71, None, 70)


def test_scores_are_rounded_as_the_reference_reads_them(tmp_path):
    rng = random.Random(0)
    for _ in range(40):
        scores = array("f", [-rng.uniform(2, 9) for _ in range(3)])
        model = {"unk_id": 0, "vocab": list(zip(["a", "aa", "aaa"], scores, strict=True))}
        ours, reference = oracle.save_and_load_both(json.dumps({"model": model}), tmp_path)
        for length in range(1, 30):
            assert ours.encode("a" * length) == reference.encode("a" * length).ids
