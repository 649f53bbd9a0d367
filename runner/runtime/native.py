"""Our C++ host (csrc/) on the executorch wheel's libraries. It never imports torch."""

import ctypes
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

from runner.errors import InputError, ModelError
from runner.runtime.cpus import default_threads
from runner.runtime.interface import Request

# In dependency order. The host has no search path of its own, because the wheel may be anywhere.
_LIBRARIES = ("", "_threadpool", "_backend_xnnpack", "_kernels_optimized", "_kernels_quantized")
_EXECUTORCH = "1.5.1"
_HOST = "runner.runtime._host"


@functools.cache
def _load() -> ModuleType | str:
    """The extension module, or why there is none."""
    wheel = importlib.util.find_spec("executorch")
    if importlib.util.find_spec(_HOST) is None:
        return "llama-main was installed without a C++ compiler; install one, then reinstall llama-main"
    places = [Path(place) for place in (wheel and wheel.submodule_search_locations) or ()]
    # The folder's name gives the version; importlib.metadata would add a tenth to the start-up time.
    root = next((place for place in places if any(place.parent.glob(f"executorch-{_EXECUTORCH}[.+]*"))), None)
    if root is None:
        return f"the native host needs executorch {_EXECUTORCH}; install that version"
    try:
        for name in _LIBRARIES:
            ctypes.CDLL(str(root / "lib" / f"libexecutorch{name}.{'dylib' if sys.platform == 'darwin' else 'so'}"))
        return importlib.import_module(_HOST)
    except (OSError, ImportError) as error:
        return f"the native host does not load ({error}); reinstall llama-main"


def unavailable() -> str | None:
    """Why there is no native runtime here, or None if there is one."""
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def host() -> ModuleType:
    """The extension module, with its kernels chosen as LLAMA_MAIN_ISA asks."""
    loaded = _load()
    if isinstance(loaded, str):
        raise ModelError(f"{loaded}.")
    supported = loaded.instruction_sets()
    wanted = os.environ.get("LLAMA_MAIN_ISA") or supported[0]
    if wanted not in supported:
        raise InputError(f"LLAMA_MAIN_ISA is {wanted!r}, which this CPU lacks. Choose from {', '.join(supported)}.")
    loaded.use_instruction_set(wanted)
    return loaded


def operators() -> set[str]:
    return set(host().operators())


def instruction_set() -> str:
    """The kernel variant in use, or "none" without the native host."""
    return "none" if unavailable() else host().instruction_set()


def read_bandwidth(threads: int | None = None) -> float | None:
    """How fast these threads read memory that no cache holds, in GB/s. None without the native host."""
    return None if unavailable() else host().read_bandwidth(threads or default_threads())


class NativeRuntime:
    name = "native"
    notice: str | None = None

    def __init__(self, request: Request) -> None:
        self._request = request
        program, methods = request.program, list(request.methods)
        names = sorted({offset for name in methods for offset in program.methods[name].backend_name_offsets()})
        paths = [os.fsencode(path) for path in (program.path, *request.data_paths)]
        try:
            self._host = host().Host(paths, methods, names, request.share_memory, request.threads)
            self._host.load(methods[0])
        except RuntimeError as error:
            raise request.load_failure(str(error).rstrip(".")) from error

    def run(self, method: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self._host.run(method, inputs)
        except RuntimeError as error:
            raise self._request.run_failure(method, str(error).rstrip(".")) from error

    def reset(self) -> None:
        self._host.reset()

    def close(self) -> None:
        # An output that is still referred to keeps its memory alive.
        self._host = None
