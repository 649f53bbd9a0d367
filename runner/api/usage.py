"""What a request cost, for its reply, the log and the metrics."""

from dataclasses import dataclass

from runner.generation import Stats
from runner.generation.results import tokens_per_second


@dataclass
class Usage:
    """The counts and times of a request's finished choices. Choices of one prompt count it once."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    choices: int = 0
    prefill_ms: float = 0.0  # of the slowest choice, since they run side by side
    decode_ms: float = 0.0

    def add(self, stats: Stats, new_prompt: bool) -> None:
        if new_prompt:
            self.prompt_tokens += stats.prompt_tokens
            self.cached_tokens += stats.reused_tokens
        self.generated_tokens += stats.generated_tokens
        self.choices += 1
        self.prefill_ms, self.decode_ms = max(self.prefill_ms, stats.prefill_ms), max(self.decode_ms, stats.decode_ms)

    @property
    def prefill_rate(self) -> float:
        return tokens_per_second(self.prompt_tokens - self.cached_tokens, self.prefill_ms)

    @property
    def decode_rate(self) -> float:
        """The time of each choice's first token is part of its prompt's."""
        return tokens_per_second(self.generated_tokens - self.choices, self.decode_ms)


@dataclass
class EmbeddingUsage:
    texts: int = 0
    tokens: int = 0  # that the model read
    cut: int = 0  # texts that were too long
