"""What both runtimes offer. Neither knows a calling convention."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from runner.errors import ModelError
from runner.program import Program
from runner.program.container import data_keys


class Runtime(Protocol):
    name: str  # "native" or "stock"
    notice: str | None  # why `auto` did not choose native
    batch_invariant: bool  # a token's logits have the same bits whatever else is in its call

    def run(self, method: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Call a method. The outputs are valid until the next call. bf16 travels as uint16 bits."""

    def reset(self) -> None:
        """Put every cache and other state back as it was just after loading."""

    def close(self) -> None: ...


class LoadRequest(NamedTuple):
    """What a runtime is asked to open."""

    program: Program
    methods: Sequence[str]
    data_paths: Sequence[Path]
    threads: int
    share_memory: bool

    def load_failure(self, reason: str) -> ModelError:
        """The error for a method that did not load. The search for missing weights is slow, so it waits until now."""
        path = self.program.path
        missing = self.program.external_keys(self.methods).difference(*map(data_keys, self.data_paths))
        if missing:
            return ModelError(
                f"{path} keeps {len(missing)} of its weights in a data file that was not given. "
                "Pass every .ptd that was exported with it in --data_paths."
            )
        return ModelError(f"{path} does not load: {reason}. If the file is damaged, download or export it again.")

    def run_failure(self, method: str, reason: str) -> ModelError:
        return ModelError(f"{self.program.path} failed in {method}: {reason}. Check the file, or export it again.")


def widen(array: np.ndarray) -> np.ndarray:
    """An output of any floating type, as float32."""
    if array.dtype == np.uint16:
        return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32, copy=False)
