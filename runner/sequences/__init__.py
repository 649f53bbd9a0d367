"""The state of each sequence, and the step that advances several of them. One interface covers every kind of file."""

from runner.sequences.choice import open_stepper
from runner.sequences.interface import Feed, State, Stepper, common_length

__all__ = ["Feed", "State", "Stepper", "common_length", "open_stepper"]
