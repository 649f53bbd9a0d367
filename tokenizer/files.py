"""Finds and reads a tokenizer's file."""

from pathlib import Path

from tokenizer.errors import TokenizerError
from tokenizer.sniffing import describe_bad_download

MAX_FILE_BYTES = 256 * 2**20
VOCABULARY, MERGES = "vocab.json", "merges.txt"
FILE_NAMES = (  # the best first
    "tokenizer.json",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.bin",
    VOCABULARY,
)


def locate(path: Path) -> Path:
    """The file itself, or the tokenizer in a folder."""
    if not path.is_dir():
        return path
    for name in FILE_NAMES:
        if (path / name).exists():
            return path / name
    raise TokenizerError(f"this folder has none of {', '.join(FILE_NAMES)}. Give the tokenizer's file.")


def read_whole(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if found := describe_bad_download(file.peek(256)):
                raise TokenizerError(f"this is {found}, not a tokenizer's file.")
            too_large = path.stat().st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise TokenizerError(f"cannot be read ({error.strerror}). Check the path.") from None
    if too_large or len(data) > MAX_FILE_BYTES:
        raise TokenizerError(f"the file is over {MAX_FILE_BYTES >> 20} MiB, which is too large for a tokenizer.")
    return data
