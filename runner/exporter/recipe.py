"""The choices of one export."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from runner.errors import InputError, ModelError
from runner.installation import require_full
from runner.program.format import checked_context

DEFAULT_CONTEXT = 2048
QUANTS = ("q4", "q8", "fp32")
CACHE_TYPES = ("fp32", "q8")  # the first is the default: it is exact, and the stock runner prefills faster with it

# Given the folder of the export's tokenizer and template: the ids of each of the user's chats or texts, with any BOS.
CalibrationData = Callable[[Path], Iterable[list[int]]]


@dataclass(frozen=True)
class Recipe:
    """With no `quant` the exporter chooses by the model's size. `context` and `kv` describe the stock runner's cache.

    For an embedding model `context` is also where texts are cut. With None they are cut where the model's files say.
    Options that no checkpoint could be exported with are refused here, rather than after a long download.
    """

    quant: str | None = None
    context: int | None = None
    calibrate: bool = False
    kv: str = CACHE_TYPES[0]
    calibration_data: CalibrationData | None = None  # it implies `calibrate`

    @classmethod
    def of(
        cls,
        quant: str | None,
        context: int | None,
        calibrate: bool = False,
        kv: str | None = None,
        data: CalibrationData | None = None,
    ) -> "Recipe":
        """None stands for the default."""
        return cls(quant, context, calibrate, cls.kv if kv is None else kv, data)

    def __post_init__(self) -> None:
        quant = self.quant
        if quant not in (None, *QUANTS):
            raise InputError(f"quant is {quant!r}, but must be one of {', '.join(QUANTS)}.")
        if self.context is not None:
            object.__setattr__(self, "context", checked_context(self.context))  # as an int: it may be numpy's
        object.__setattr__(self, "calibrate", self.calibrate or self.calibration_data is not None)
        if self.calibrate and quant not in (None, "q4"):
            raise InputError(f"calibrate improves 4-bit weights, but quant is {quant}. Use q4, or leave it out.")
        if self.kv not in CACHE_TYPES:
            raise InputError(f"kv is {self.kv!r}, but an export's cache must be {' or '.join(CACHE_TYPES)}.")
        if self.calibrate:
            require_full("Calibrating")

    @property
    def cache_length(self) -> int:
        """The positions in the stock runner's cache."""
        return self.context or DEFAULT_CONTEXT


def context_within(context: int | None, limit: int, limit_name: str, model_name: object) -> int:
    """The default context shrinks to a model's limit, even if the user gave it. Any other past it is refused."""
    context = context or DEFAULT_CONTEXT
    if context > limit and context != DEFAULT_CONTEXT:
        raise ModelError(
            f"{model_name}: a context of {context:,} is past {limit_name} ({limit:,}). Use --context {limit} or less."
        )
    return min(context, limit)
