"""One sample of the tokenizer benchmark, in a process that has seen nothing: ENGINE TOKENIZER TEXT CACHE."""

import sys
import time
from collections.abc import Callable, Sequence

Encode = Callable[[str], Sequence[int]]


def load(engine: str, path: str, cache: str) -> Encode:
    if engine == "llama-main":
        from tokenizer import Tokenizer

        ours = Tokenizer.from_file(path, cache)
        return lambda text: ours.encode(text, add_special_tokens=False)
    if engine == "fastokens":
        import fastokens

        fast = fastokens.Tokenizer.from_file(path)
        return lambda text: fast.encode(text, add_special_tokens=False).ids
    if engine == "tiktoken":
        return load_tiktoken(path)
    import tokenizers

    reference = tokenizers.Tokenizer.from_file(path)
    if engine == "tokenizers, no offsets":
        return lambda text: reference.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return lambda text: reference.encode(text, add_special_tokens=False).ids


def load_tiktoken(path: str) -> Encode:
    """It cannot read a tokenizer.json, so give it the vocabulary and the pattern of a byte-level one."""
    import json

    import tiktoken

    from tokenizer.byte_level import from_alphabet

    with open(path, "rb") as file:
        settings = json.load(file)
    ranks = {from_alphabet(token): rank for token, rank in settings["model"]["vocab"].items()}
    pattern = settings["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    return tiktoken.Encoding(path, pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode_ordinary


def peak_megabytes() -> float:
    if sys.platform == "linux":  # its ru_maxrss starts at the parent's
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(engine: str, path: str, text_path: str, cache: str) -> None:
    with open(text_path, encoding="utf-8", newline="") as file:
        text = file.read()
    start = time.process_time()
    encode = load(engine, path, cache)
    loaded = time.process_time()
    ids = encode(text)
    print(loaded - start, time.process_time() - loaded, peak_megabytes(), hash(tuple(ids)))


if __name__ == "__main__":
    main(*sys.argv[1:])
