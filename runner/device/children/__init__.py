"""Scripts that run ExecuTorch's C++ code in a process of its own, because it can abort. They import nothing of ours."""

import sys
from pathlib import Path


def child_command(name: str) -> list[str]:
    return [sys.executable, str(Path(__file__).parent), name]
