"""Holds one model in one engine, and times what it is asked to: a JSON request a line in, an answer a line out.

usage: python -P _worker.py native|stock MODEL.pte TOKENIZER_FOLDER THREADS
The stock side imports nothing of ours, so that its start and its memory are its own.
"""

import json
import os
import sys
from time import perf_counter
from typing import Any

_WORD = " the"  # the stock runner takes only text; this is one token, and its rates use its own count anyway
_PASSAGE = (
    "The harbour town wakes early. Before the sun is up, the fishing boats have left the quay, and the baker has set "
    "out the first trays of bread. By eight the market is full: farmers bring cheese and apples from the hills, and "
    "children run between the stalls on their way to school. In the afternoon the wind turns, the boats come home, and "
    "gulls follow them all the way to the steps. The old lighthouse keeper writes down the name of each one as it "
    "passes, just as his father did, and when the last is safely in he climbs the stairs, lights the lamp and puts the "
    "kettle on. Nobody in the town can remember an evening when the lamp was late."
)
# Raw completions, so that every model gets the same task, whatever its chat template.
PROMPTS = {
    "quote": f'The book opens: "{_PASSAGE}"\n\nHere is that opening again, word for word: "The harbour town wakes',
    "other": "Here is how a compiler turns source code into a running program. First,",
}


class Native:
    def __init__(self, program: str, tokenizer: str, threads: int) -> None:
        from runner.generation import Engine
        from runner.validation import bench

        self._bench = bench
        self._engine = Engine.open(program, tokenizer, runtime="native", threads=threads)

    def warm_up(self) -> None:
        self._bench.warm_up(self._engine)

    def prefill(self, tokens: int) -> float:
        return self._bench.time_prefill(self._engine, tokens)

    def decode(self, tokens: int, depth: int) -> float:
        return self._bench.time_decode(self._engine, tokens, depth)

    def step_bytes(self) -> int:
        return self._bench.step_bytes(self._engine)

    def reply(self, prompt: str, tokens: int, speculate: bool) -> dict[str, Any]:
        # Left greedy, a small model soon repeats itself, and then this would not be other text.
        sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 1} if prompt == "other" else {}
        pieces = list(self._stream(prompt, tokens, speculate, **sampling))
        return {"ids": [piece.token_id for piece in pieces], "rate": pieces[-1].stats.decode_tokens_per_second}

    def python_share(self, tokens: int) -> float:
        """The percentage of greedy, streamed decoding that is spent outside the compiled host's `step`."""
        runtime: Any = self._engine.session.runtime
        pieces = self._stream("other", tokens, speculate=False)
        next(pieces)  # the prefill
        runtime._host = timed = _TimedHost(runtime._host)
        with open(os.devnull, "w", encoding="utf-8") as out:
            started = perf_counter()
            for piece in pieces:
                print(piece.text, end="", file=out, flush=True)
            total = perf_counter() - started
        runtime._host = timed.host
        return 100 * (1 - timed.seconds / total)

    def _stream(self, prompt: str, tokens: int, speculate: bool, **sampling: Any) -> Any:
        from runner.generation import Options

        options = Options(max_tokens=tokens + 1, ignore_eos=True, speculate=speculate, **sampling)
        return self._engine.stream(self._engine.encode(PROMPTS[prompt]), options)


class _TimedHost:
    def __init__(self, host: Any) -> None:
        self.host, self.seconds = host, 0.0

    def step(self, *args: Any) -> Any:
        started = perf_counter()
        outputs = self.host.step(*args)
        self.seconds += perf_counter() - started
        return outputs


class Stock:
    """ExecuTorch's TextLLMRunner, the class behind its llama_main, timed by its own statistics."""

    def __init__(self, program: str, tokenizer: str, threads: int) -> None:
        import importlib

        bindings = importlib.import_module("executorch.extension.pybindings.portable_lib")
        importlib.import_module("executorch.kernels.quantized")
        importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")
        self._module = importlib.import_module("executorch.extension.llm.runner")
        bindings._unsafe_reset_threadpool(threads)
        self._runner = self._module.TextLLMRunner(program, tokenizer)

    def warm_up(self) -> None:
        self._generate(_WORD * 32, 3)

    def first_token(self, prompt: str) -> None:
        self._generate(prompt, 1)

    def prefill(self, tokens: int) -> float:
        stats = self._generate(_WORD * tokens, 1)
        return 1000 * stats["prompt_tokens"] / max(1, stats["prompt_eval_end_ms"] - stats["inference_start_ms"])

    def decode(self, tokens: int, depth: int) -> float:
        # The bindings cannot ignore a stop id, so the prompt is one that a model does not tire of.
        stats = self._generate(_WORD * depth or "1, 2, 3,", tokens + 1)
        steps = stats["generated_tokens"]
        if 2 * steps < tokens:
            raise RuntimeError(f"The stock runner stopped after {steps} of {tokens} tokens, too few to time.")
        return 1000 * steps / max(1, stats["inference_end_ms"] - stats["prompt_eval_end_ms"])

    def _generate(self, prompt: str, new_tokens: int) -> dict[str, int]:
        config = self._module.GenerationConfig(echo=False, max_new_tokens=new_tokens, temperature=0)
        reports: list[str] = []
        self._runner.reset()
        self._runner.generate(prompt, config, None, lambda stats: reports.append(stats.to_json_string()))
        return json.loads(reports[0])


def main(engine: str, program: str, tokenizer: str, threads: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the stock runner prints its text
    model = {"native": Native, "stock": Stock}[engine](program, tokenizer, int(threads))
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(model, method)(*args)), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
