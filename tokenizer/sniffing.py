"""What a file's first bytes say about it."""

_HTML_STARTS = ("<!doctype html", "<html", "<head", "<body")


def opening_text(data: bytes) -> str:
    """How a file starts, past any byte-order mark and white space. It is for telling formats apart, not for reading."""
    return data[:4096].decode("utf-8-sig", "ignore").lstrip(" \t\r\n\v\f\0")


def describe_bad_download(head: bytes) -> str | None:
    """What was downloaded in place of the real file, to follow "PATH is ". The first 256 bytes are enough."""
    text = opening_text(head).lower()
    if text.startswith("version https://git-lfs"):
        return "a Git LFS pointer (`git lfs pull` fetches the real file)"
    if text.startswith(_HTML_STARTS):
        return "an HTML page (a failed download, or a link to the page instead of the file)"
    if head.startswith((b"\x1f\x8b\x08", b"\xfd7zXZ\0")):
        return "a compressed file (unpack it first)"
    return None
