"""Runs TextLLMRunner once, on the arguments MODEL TOKENIZER PROMPT TOKENS, and writes its figures to stderr as JSON.

With a fifth argument, the size of a tile, it runs MultimodalRunner on one tile and then the prompt.
"""

import json
import re
import sys
from pathlib import Path

from runner.device.children.wheels import load_llm_runner, load_runtime


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def main() -> None:
    model, tokenizer, prompt, tokens, *tile_size = sys.argv[1:]
    if tile_size:
        import torch
    load_runtime()
    llm = load_llm_runner()
    kind, inputs = llm.TextLLMRunner, prompt
    if tile_size:
        tile = llm.make_image_input(torch.rand(3, int(tile_size[0]), int(tile_size[0])))
        kind, inputs = llm.MultimodalRunner, [tile, llm.make_text_input(prompt)]  # type: ignore[assignment]
    before = resident("VmRSS")  # Python and torch's libraries, which no app has
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    stats: list[dict] = []
    settings = llm.GenerationConfig(max_new_tokens=int(tokens), temperature=0.0, echo=False)
    kind(model, tokenizer).generate(
        inputs, settings, None, lambda each: stats.append(json.loads(each.to_json_string()))
    )
    print("\n" + json.dumps(stats[0] | {"peak": resident("VmHWM") - before}), file=sys.stderr)


if __name__ == "__main__":
    main()
