"""What an embedding model's file says about the steps around its layers: prompts, cutting, pooling and normalising."""

import json
from dataclasses import asdict, dataclass

from runner.program.flatbuffer import parsing
from runner.program.format import MAX_CONTEXT, PIPELINE_METADATA
from runner.program.program import Program

# By sentence-transformers' names, in the order in which it joins several.
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    pooling: list[str]  # their results are joined end to end
    include_prompt: bool  # the prompt's tokens are pooled too
    normalize: bool
    dimensions: int  # fewer than pooling gives where the model keeps only the first, after normalising
    longest: int  # tokens, the prompt and the markers included
    cut_left: bool  # a longer text loses its start, not its end
    prompts: dict[str, str]
    default_prompt: str | None  # a key of `prompts`

    def metadata(self) -> dict[str, str]:
        return {PIPELINE_METADATA: json.dumps(asdict(self), separators=(",", ":"))}

    @classmethod
    def read(cls, program: Program) -> "Pipeline":
        with parsing(program.path):
            [text] = program.metadata[PIPELINE_METADATA]
            try:
                pipeline = cls(**json.loads(text))
                if not pipeline._is_sound():
                    raise ValueError(text)
            except (TypeError, AttributeError, RecursionError) as error:
                raise ValueError(text) from error
        return pipeline

    def _is_sound(self) -> bool:
        return (
            bool(self.pooling)
            and all(mode in POOLINGS for mode in self.pooling)
            and all(type(count) is int and 1 <= count <= MAX_CONTEXT for count in (self.dimensions, self.longest))
            and all(isinstance(prompt, str) for prompt in self.prompts.values())
            and self.default_prompt in (None, *self.prompts)
        )
