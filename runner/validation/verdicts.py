"""The result of one check."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Verdict:
    """Only a `fail` fails the whole. `data` has the figures behind `detail`, for scripts."""

    status: Literal["pass", "warn", "fail", "skip"]
    detail: str
    remedy: str | None = None
    data: dict[str, Any] = field(default_factory=dict)
    examples: tuple[str, ...] = ()  # lines to show below
