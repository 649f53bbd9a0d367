"""Finds and reads a tokenizer's file, and recognises the files that people pass by mistake."""

from pathlib import Path

from tokenizer.errors import TokenizerError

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
_HTML_STARTS = (b"<!doctype html", b"<html", b"<head", b"<body")


def describe_foreign(head: bytes) -> str | None:
    """Name a well-known kind of file from its first bytes (256 are enough), to follow "PATH is ".

    >>> describe_foreign(b"GGUF\\x03")
    'a GGUF file (the format of llama.cpp)'
    """
    text = head[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer (`git lfs pull` fetches the real file)"
    if text.startswith(_HTML_STARTS):
        return "an HTML page (a failed download, or a link to the page instead of the file)"
    if head.startswith(b"GGUF"):
        return "a GGUF file (the format of llama.cpp)"
    if head[4:6] == b"ET" and head[6:8].isdigit():
        return "an ExecuTorch .pte program"
    if head[4:6] == b"FT" and head[6:8].isdigit():
        return "an ExecuTorch .ptd data file"
    if head.startswith(b"PK\x03\x04"):
        return "a zip archive (perhaps a PyTorch checkpoint)"
    if head[4:10] == b'\0\0\0\0{"':
        return "a safetensors file of weights"
    if head.startswith((b"\x1f\x8b\x08", b"\xfd7zXZ\0")):
        return "a compressed file (unpack it first)"
    return None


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
            if foreign := describe_foreign(file.peek(256)):
                raise TokenizerError(f"this is {foreign}, not a tokenizer's file.")
            too_large = path.stat().st_size > MAX_FILE_BYTES
            data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise TokenizerError(f"cannot be read ({error.strerror}). Check the path.") from None
    if too_large or len(data) > MAX_FILE_BYTES:
        raise TokenizerError(f"the file is over {MAX_FILE_BYTES >> 20} MiB, which is too large for a tokenizer.")
    return data
