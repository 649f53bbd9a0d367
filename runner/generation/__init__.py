"""The generate loop, and the session, sampling, stopping and constraints that it is made of."""

from runner.generation.engine import Engine
from runner.generation.options import Options
from runner.generation.results import Logprob, Piece, Result, Stats, collect
from runner.generation.session import Session

__all__ = ["Engine", "Logprob", "Options", "Piece", "Result", "Session", "Stats", "collect"]
