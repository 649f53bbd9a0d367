"""Random text, patterns and pipelines. The pipelines are built and saved by the reference."""

import functools
import io
import json
from array import array

import sentencepiece
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

COMMON = [*"aaabbcde  ", "▁", "\n", "the", " and", "é", "中", "1", "23", ".", "'s"]
AWKWARD = [
    *"ABİıſßẞΣςǅKÅﬁ㋿①²½٣_-!,?$<>|#\t\r\x00\x1c\x85\xa0\xad\u2028\u3000\u200b\u200d\ufeff\ufffdĠ",
    *"\u0301\u0323\u0345\u0f73\u1dfa\u1acf\u0295\ua7cb\ua7ce\U00010d4a\U00010940\U00011de0\U000323b0\U000e0100",
    *"한\u1112\u1161\u11abがか\u3099カーяй文🦜\u0600\u093f",
    *["\U00011935\U00011930", "👩‍👩‍👧", "🇫🇷", "\r\n", "   ", "\n\n", "'LL", " n't", "1234567", "##", "</w>", "<0x41>"],
    *["<s>", "</s>", "<unk>", "[X]", " <s> ", "Ab", "ab c"],
]
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
PATTERNS = [
    *[r"\s+", r" ?\p{L}+", r"\w+|\W", r"\d{1,3}+", r"^.", r".$", r"\b", r"a*", r" {2,}", r"(?i)[a-c]|'ll", r"\p{Han}"],
    *[r"(?<=a)b|(?=c)", r"[^\s\p{L}\p{N}]+", r"(.)\1", r"[[:punct:]]", r"\p{Lu}\p{Ll}*|\p{M}|.|\n", r"|a", r"\s+\z"],
]
LITERALS = [" ", "a", "ab", "▁", ".", "\n", "  "]


def character(rng):
    code = rng.randrange(rng.choice([0x80, 0x800, 0x3400, 0x10000, 0x20000, 0x110000]))
    return chr(code) if not 0xD800 <= code < 0xE000 else "?"


def text(rng, extra=(), longest=12):
    pools = [COMMON, COMMON, AWKWARD, extra or COMMON, None]
    pools = rng.sample(pools, rng.randint(1, len(pools)))
    parts = (rng.choice(pool) if pool else character(rng) for pool in rng.choices(pools, k=rng.randint(0, longest)))
    return "".join(part * (rng.randint(2, 70) if rng.random() < 0.02 else 1) for part in parts)


def expression(rng, depth=0):
    """A random pattern in Oniguruma's syntax."""
    classes = [r"\s", r"\S", r"\w", r"\W", r"\d", r"\h", r"\p{L}", r"\P{N}", r"\p{^Ll}", r"\p{Latin}", r"\p{C}"]
    characters = ["a", "b", "s", "i", "k", " ", "é", r"\n", r"\.", r"\x41", r"\x{4e2d}", r"\u2581", "1", "-"]
    members = [*classes, *characters[:-1], "a-e", "[:alpha:]", "[:^space:]", "[:upper:]", "[^a]", r"\-", "|", "~"]

    def atom():
        kind = rng.random()
        if kind < 0.2 and depth < 2:
            return rng.choice(["(", "(?:", "(?>", "(?m:"]) + expression(rng, depth + 1) + ")"
        if kind < 0.4:
            operands = ("".join(rng.sample(members, rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2])))
            return rng.choice(["[", "[^"]) + "&&".join(operands) + "]"
        return rng.choice([*classes, *characters, ".", r"\R", "(?i:k)", "(?i:'s|i)", "(?i:[a-c])"])

    def item():
        if rng.random() < 0.15:
            return rng.choice(["^", "$", r"\b", r"\B", r"\A", r"\z", r"\Z", r"(?!\S)", r"(?<=\s)", "(?=a)", "(?<!a)"])
        repeats = ["?", "*", "+", "+?", "++", "{2}", "{,2}", "{1,2}+", "{2}?", "{1,3}?"]
        chosen = atom()
        return chosen + (
            "" if chosen.startswith("(?:") else rng.choice(repeats + [""] * 12)
        )  # Oniguruma refuses (?:^)+

    return "|".join("".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3)))


def train_sentencepiece(sentences, **options):
    model = io.BytesIO()
    options = {"hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(sentences), model_writer=model, **options)
    return model.getvalue()


@functools.cache
def charsmap():
    """SentencePiece's default rules."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(train_sentencepiece(["a b"], vocab_size=10))
    return model.normalizer_spec.precompiled_charsmap


def _flags(rng, *names):
    return {name: rng.random() < 0.5 for name in names}


def _pattern(rng):
    return Regex(rng.choice(PATTERNS)) if rng.random() < 0.6 else rng.choice(LITERALS)


def _metaspace(rng):
    return {"replacement": rng.choice("▁▁_"), "prepend_scheme": rng.choice(["always", "first", "never"])}


def _sequence(rng, module, makers):
    stages = [rng.choice(makers)() for _ in range(rng.choice([0, 1, 1, 2, 3]))]
    return stages[0] if len(stages) == 1 else module.Sequence(stages) if stages or rng.random() < 0.3 else None


def normalizer(rng):
    n = normalizers
    bert = _flags(rng, "clean_text", "handle_chinese_chars", "lowercase")
    # The reference panics on some texts after replacing an empty match.
    replaced = rng.choice([*LITERALS, Regex(r"\s+"), Regex(r"^\p{L}"), Regex(" {2,}"), Regex(r"\d|b$")])
    makers = [
        *[n.NFC, n.NFD, n.NFKC, n.NFKD, n.Lowercase, n.Nmt, n.StripAccents, n.ByteLevel],
        lambda: n.BertNormalizer(strip_accents=rng.choice([None, True, False]), **bert),
        lambda: n.Strip(**_flags(rng, "left", "right")),
        lambda: n.Replace(replaced, rng.choice(["", "▁", " ", r"\1x"])),
        lambda: n.Prepend(rng.choice(["▁", " ", "ab"])),
        lambda: n.Precompiled(charsmap()),
    ]
    return _sequence(rng, n, makers)


def pre_tokenizer(rng):
    p = pre_tokenizers
    makers = [
        *[p.BertPreTokenizer, p.Whitespace, p.WhitespaceSplit, p.UnicodeScripts],
        lambda: p.ByteLevel(**_flags(rng, "add_prefix_space", "use_regex")),
        lambda: p.CharDelimiterSplit(rng.choice(" a]^")),
        lambda: p.Digits(rng.random() < 0.5),
        lambda: p.FixedLength(rng.randint(1, 5)),
        lambda: p.Punctuation(rng.choice(BEHAVIORS)),
        *[lambda: p.Metaspace(split=rng.random() < 0.5, **_metaspace(rng))] * 3,
        *[lambda: p.Split(_pattern(rng), rng.choice(BEHAVIORS), rng.random() < 0.3)] * 3,
    ]
    return _sequence(rng, p, makers)


def decoder(rng):
    d = decoders
    makers = [
        *[d.ByteFallback, d.ByteFallback, d.ByteLevel, d.Fuse, d.BPEDecoder],
        lambda: d.CTC("<unk>", "a", rng.random() < 0.5),
        lambda: d.Metaspace(**_metaspace(rng)),
        lambda: d.Replace(_pattern(rng), rng.choice(["", " ", "x"])),
        lambda: d.Strip(rng.choice(" a▁"), rng.randint(0, 2), rng.choice([0, 0, 1])),
        lambda: d.WordPiece(cleanup=rng.random() < 0.5),
    ]
    return _sequence(rng, d, makers)


def post_processor(rng):
    p = processors
    single = rng.choice(["<s> $A", "$A </s>", "<s> <s> $A </s>", "$A", "$A </s> $A"])
    makers = [
        p.ByteLevel,
        lambda: p.BertProcessing(("</s>", 2), ("<s>", 1)),
        lambda: p.RobertaProcessing(("</s>", 2), ("<s>", 1)),
        lambda: p.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)]),
    ]
    return rng.choice([None, rng.choice(makers)(), p.Sequence([rng.choice(makers)(), rng.choice(makers[:3])()])])


def _bpe(rng, tokens, alphabet):
    prefix, suffix = rng.choice(["", "", "", "##"]), rng.choice(["", "", "", "</w>"])
    tokens = list(dict.fromkeys([*tokens, *(p + c + s for c in alphabet for p in ("", prefix) for s in ("", suffix))]))
    active = [token for token in tokens if token.removeprefix(prefix).removesuffix(suffix) in [*"abcde▁Ġ th", "<unk>"]]
    merges = []
    for _ in range(rng.choice([0, 30, 150])):
        left, right = rng.choice(active), rng.choice([token for token in active if token.startswith(prefix)])
        merges.append((left, right))
        if (merged := left + right[len(prefix) :]) not in tokens:
            tokens.append(merged)
            active += [merged] * (len(merged) < 6)
    if rng.random() < 0.4:
        rng.shuffle(merges)  # no trainer gives this order, but converted files do
    options = _flags(rng, "fuse_unk", "byte_fallback") | {"ignore_merges": rng.random() < 0.3}
    named = {"continuing_subword_prefix": prefix, "end_of_word_suffix": suffix, "unk_token": rng.choice(["", "<unk>"])}
    return models.BPE(_numbered(tokens), merges, **options, **{key: value for key, value in named.items() if value})


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def model(rng):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(rng.choice([0, 0xD0, 256])))]
    alphabet = sorted({*"".join(COMMON + rng.sample(AWKWARD, 30)), "_", *sorted(pre_tokenizers.ByteLevel.alphabet())})
    kind = rng.choice(["BPE", "BPE", "BPE", "Unigram", "WordPiece", "WordLevel"])
    if kind == "BPE":
        return _bpe(rng, tokens, alphabet)
    tokens += alphabet + ["".join(rng.choices(COMMON, k=rng.randint(1, 3))) for _ in range(150)]
    if kind == "Unigram":
        scores = array("f", [-rng.uniform(1, 9) for _ in range(20)])  # few, so that paths tie
        return models.Unigram([(token, rng.choice(scores)) for token in tokens], 0, rng.random() < 0.5)
    if kind == "WordLevel":
        return models.WordLevel(_numbered(tokens), "<unk>")
    tokens += ["##" + token for token in tokens if rng.random() < 0.9]
    return models.WordPiece(_numbered(tokens), unk_token="<unk>", max_input_chars_per_word=rng.choice([5, 100]))


def pipeline(rng):
    """The text of a tokenizer.json."""
    built = tokenizers.Tokenizer(model(rng))
    for make in (normalizer, pre_tokenizer, post_processor, decoder):
        if (stage := make(rng)) is not None:
            setattr(built, make.__name__, stage)
    spellings = set()
    for content in rng.sample(["<s>", "</s>", "[X]", "Ab", "ab c", "the", "é", "\n\n", "<s", "中"], rng.randint(0, 5)):
        flags = _flags(rng, "lstrip", "rstrip", "normalized", "special") | {"single_word": rng.random() < 0.2}
        spelling = built.normalizer.normalize_str(content) if built.normalizer and flags["normalized"] else content
        if spelling.strip() and spelling not in spellings:  # which of two alike the reference finds is left to chance
            spellings.add(spelling)
            built.add_tokens([AddedToken(content, **flags)])
    return built.to_str()


def spelling_out(**stages):
    """A tokenizer.json whose ids show every byte and every word boundary that its stages produce."""
    tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    bpe = {"type": "BPE", "vocab": _numbered(tokens), "merges": [], "byte_fallback": True, "end_of_word_suffix": "\0"}
    return json.dumps({"model": bpe, **stages})
