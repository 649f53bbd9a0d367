"""The long comparison with the reference, run by hand: python -m tests.tokenizer.long_run FOLDER...

Each FOLDER holds the tokenizer.json of one family.
"""

import random
import sys
from pathlib import Path

from tests.tokenizer import generators, oracle

CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
STRINGS = 50_000  # for each family


def differences(ours, reference, texts):
    found = 0
    for text in texts:
        ids = reference.encode_batch_fast([text])[0].ids
        if ours.encode(text) != ids or ours.decode(ids, False) != reference.decode(ids, False):
            print(f"  differs: {text[:60]!a}")
            found += 1
    return found


def every_code_point():
    """Between letters, where its class decides how the text is split."""
    return ("a".join(["", *CHARACTERS[start : start + 16384], ""]) for start in range(0, len(CHARACTERS), 16384))


def main(folders):
    total = 0
    for path in (Path(folder, "tokenizer.json") for folder in folders):
        ours, reference = oracle.load_both(path)
        rng = random.Random(path.parent.name)
        added = list(ours.added_tokens)[:200]
        in_points = differences(ours, reference, every_code_point())
        in_strings = differences(ours, reference, (generators.text(rng, added) for _ in range(STRINGS)))
        print(f"{path.parent.name}: {in_points} in every code point, {in_strings} in {STRINGS:,} strings", flush=True)
        total += in_points + in_strings
    return total


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
