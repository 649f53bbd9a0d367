"""Writing to a disk that may be full or read-only, by a process that may be killed."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Write under a temporary name, then rename: a reader sees the old file or the whole new one.

    The new file keeps the old one's permissions. A `private` one, and a folder made for it, are the owner's alone.
    """
    path.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            if not private:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, temporary)  # before there is anything in it to read
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def output_file(path: Path) -> AbstractContextManager[BinaryIO]:
    """`replacing` for a path that the user named. A link is followed, and a device or a pipe is not replaced."""
    return path.open("wb") if path.exists() and not path.is_file() else replacing(Path(os.path.realpath(path)))


def write(path: Path, text: str) -> None:
    """`replacing` for a text."""
    with replacing(path) as file:
        file.write(text.encode())


def write_output(path: Path, text: str) -> None:
    """`output_file` for a text."""
    with output_file(path) as file:
        file.write(text.encode())


def is_out_of_space(error: BaseException) -> bool:
    # Compiled libraries, such as the Hub's downloader, pass on the system's message but not its errno.
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


def is_unwritable(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)


def scratch_folder() -> Path:
    """A new private folder that lasts as long as this process."""
    import atexit
    import tempfile

    folder = tempfile.mkdtemp(prefix="llama-main-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
