"""Who runs XNNPACK's graphs in the native runtime: our kernels, or XNNPACK itself."""

import os
from typing import NamedTuple

from runner.errors import InputError

_VARIABLE = "LLAMA_MAIN_KERNELS"
# Ours win a near-tie. The trial's weights stay in the CPU's caches, which flatters XNNPACK: on x86-64 the trial is
# about even, while real models take 0.7 of XNNPACK's time. Ours also load at once and allow speculation.
_MAX_TIME_RATIO = 1.25

# For each instruction set, our time over XNNPACK's on this machine. runner/tuning.py fills it.
time_ratios: dict[str, float] = {}


class KernelChoice(NamedTuple):
    own: bool
    reason: str
    settled: bool = True  # False: no figure says which is faster here


def choose_kernels(instruction_set: str) -> KernelChoice:
    if given := os.environ.get(_VARIABLE):
        if given not in ("own", "xnnpack"):
            raise InputError(f"{_VARIABLE} is {given!r}. Unset it, or choose own or xnnpack.")
        return KernelChoice(given == "own", f"set by {_VARIABLE}")
    if instruction_set.startswith("avx"):
        return KernelChoice(True, "the faster on x86-64")
    if (ratio := time_ratios.get(instruction_set)) is None:
        return KernelChoice(False, "ours have not been timed here", settled=False)
    return KernelChoice(ratio <= _MAX_TIME_RATIO, f"timed here, ours took {ratio:.2f} times as long as XNNPACK's")
