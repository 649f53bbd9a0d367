"""Names the files that people pass by mistake: a failed download, or a model in place of its tokenizer."""

_HTML_STARTS = ("<!doctype html", "<html", "<head", "<body")


def opening_text(data: bytes) -> str:
    """How a file starts, past any byte-order mark and white space. It is for telling formats apart, not for reading."""
    return data[:4096].decode("utf-8-sig", "ignore").lstrip(" \t\r\n\v\f\0")


def identify(head: bytes) -> str | None:
    """Name a well-known kind of file from its first bytes (256 are enough), to follow "PATH is ".

    >>> identify(b"GGUF\\x03")
    'a GGUF file (the format of llama.cpp)'
    """
    text = opening_text(head).lower()
    if text.startswith("version https://git-lfs"):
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
