"""scikit-build-core, given ExecuTorch's headers and libraries without the many packages that executorch depends on.

A build requirement cannot leave its dependencies out, so the one wheel is downloaded here instead. The installer's own
flags, such as --find-links, do not reach this process. So if pip cannot download the wheel by itself, executorch
becomes an ordinary build requirement after all, and CMake finds it installed.
"""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from pinned_wheels import HOST_FILES, extract, requirement
from scikit_build_core import build

Settings = dict[str, Any] | None

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _left_to_the_installer()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _left_to_the_installer()


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    with _executorch_settings() as ours:
        return build.build_wheel(wheel_directory, ours | (config_settings or {}), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _executorch_settings() as ours:
        return build.build_editable(wheel_directory, ours | (config_settings or {}), metadata_directory)


def _is_installed() -> bool:
    versions = (found.version.partition("+")[0] for found in metadata.distributions(name="executorch"))
    return any(f"executorch=={version}" == requirement("executorch") for version in versions)


def _left_to_the_installer() -> list[str]:
    """Each hook has a process of its own, so this only tries the download. The build then finds it in pip's cache."""
    try:
        if not _is_installed():
            extract("executorch", (), Path(), "--retries=1")
    except subprocess.CalledProcessError:
        return [requirement("executorch")]
    return []


@contextmanager
def _executorch_settings() -> Iterator[dict[str, str]]:
    if _is_installed():
        yield {}
        return
    with tempfile.TemporaryDirectory() as scratch:
        extract("executorch", HOST_FILES, Path(scratch))
        yield {"cmake.define.EXECUTORCH": str(Path(scratch, "executorch"))}
