"""Chooses the runtime for a file, or says why none can run it."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from runner.errors import InputError, ModelError
from runner.installation import require_full
from runner.program import Program
from runner.program.container import data_keys
from runner.program.file_schemas import XNNPACK_BACKEND
from runner.runtime import native
from runner.runtime.interface import LoadRequest, Runtime
from runner.runtime.machine import default_threads, memory_bytes
from runner.sizes import checked_count

MAX_THREADS = 256
_TARGETS = {
    "QnnBackend": "Qualcomm QNN",
    "CoreMLBackend": "Apple Core ML",
    "MPSBackend": "Apple GPUs",
    "MetalBackend": "Apple GPUs",
    "MLXBackend": "Apple MLX",
    "VulkanBackend": "Vulkan GPUs",
    "CudaBackend": "NVIDIA GPUs",
    "OpenvinoBackend": "Intel OpenVINO",
    "NeuropilotBackend": "MediaTek NPUs",
    "EnnBackend": "Samsung NPUs",
    "EthosUBackend": "Arm Ethos-U",
    "VgfBackend": "Arm VGF",
    "TOSABackend": "Arm TOSA",
    "NeutronBackend": "NXP NPUs",
}
_EXPORT_AGAIN = "export the model for XNNPACK with `llama-main export`"


def open_runtime(
    program: Program,
    methods: Sequence[str],
    *,
    data_paths: Sequence[str | PathLike[str]] = (),
    choice: str = "auto",
    threads: int | None = None,
    share_memory: bool = False,
) -> Runtime:
    """Load the first of `methods` now, and the others when first called.

    With `share_memory` they use the same planned buffers, and so see one cache. `threads` belongs to the process.
    """
    check_choice(choice)
    threads = default_threads() if threads is None else checked_count("threads", threads, 1, MAX_THREADS)
    refuse_other_backends(program)
    _check_memory(program, methods)
    paths = list(dict.fromkeys(map(Path, data_paths)))
    _check_data_files(paths)
    request = LoadRequest(program, list(methods), paths, threads, share_memory)
    needed = {operator for name in methods for operator in program.methods[name].operators}
    obstacle = None if choice == "stock" else _native_obstacle(needed)
    if choice != "stock" and obstacle is None:
        return native.NativeRuntime(request)
    if obstacle:
        require_full(f"{program.path} cannot run on the native runtime: {obstacle}. The stock runtime")
    if choice == "native":
        raise ModelError(f"{program.path} cannot run on the native runtime: {obstacle}. Or use --runtime stock.")
    return _open_stock(request, needed, obstacle and f"using the slower stock runtime: {obstacle}.")


def check_choice(choice: str) -> None:
    """Refuse a runtime that no file could run on here."""
    if choice not in ("auto", "native", "stock"):
        raise InputError(f"there is no runtime {choice!r}. Choose auto, native or stock.")
    if choice == "stock":
        require_full("The stock runtime")
    elif reason := native.unavailable():
        require_full(f"There is no native runtime: {reason}. The stock runtime")


def prefers_native(choice: str) -> bool:
    """Whether one of our own exports would go to the native runtime."""
    return choice == "native" or (choice == "auto" and not native.unavailable())


def refuse_other_backends(program: Program) -> None:
    for method in program.methods.values():
        for backend in set(method.backends) - {XNNPACK_BACKEND}:
            raise ModelError(
                f"{program.path} was exported for {backend} ({_TARGETS.get(backend, 'not a CPU backend that we know')})"
                f" and cannot run on this CPU. Use that backend's own runner, or {_EXPORT_AGAIN}."
            )


def _native_obstacle(needed: set[str]) -> str | None:
    if reason := native.unavailable():
        return reason
    lacking = sorted(needed - native.operators())
    return f"the native host has no {', '.join(lacking)}" if lacking else None


def _open_stock(request: LoadRequest, needed: set[str], notice: str | None) -> Runtime:
    from runner.runtime import stock

    if lacking := sorted(needed - stock.operators()):
        raise ModelError(
            f"{request.program.path} needs {', '.join(lacking)}, for which this ExecuTorch build has no kernel. "
            f"To run it here, {_EXPORT_AGAIN} (8da4w)."
        )
    return stock.StockRuntime(request, notice)


def _check_memory(program: Program, methods: Sequence[str]) -> None:
    planned, memory = max(sum(program.methods[name].planned_bytes) for name in methods), memory_bytes()
    if planned > memory:
        raise ModelError(
            f"{program.path} plans {planned / 1e9:,.1f} GB for its cache and activations, but this machine has "
            f"{memory / 1e9:,.1f} GB. Export it with a shorter --context."
        )


def _check_data_files(paths: list[Path]) -> None:
    owners: dict[str, Path] = {}
    for path in paths:
        for key in data_keys(path):
            if owners.setdefault(key, path) != path:
                raise ModelError(f"{owners[key]} and {path} both hold the weight {key!r}. Pass only one of them.")
