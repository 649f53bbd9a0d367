"""The scheduler, and the sampling, stopping, constraints and speculation of each reply that it runs."""

from runner.generation.engine import Engine
from runner.generation.interleaving import interleave
from runner.generation.options import Options
from runner.generation.results import Logprob, Piece, Result, Stats, collect
from runner.generation.session import Session

__all__ = ["Engine", "Logprob", "Options", "Piece", "Result", "Session", "Stats", "collect", "interleave"]
