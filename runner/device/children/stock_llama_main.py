"""llama_main's flags over the wheel's TextLLMRunner, the C++ loop that llama_main and Android's LlmModule both run."""

import argparse
import os
import sys
from pathlib import Path


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("model_path", "tokenizer_path", "data_paths", "prompt", "prompt_file"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--temperature", type=float, default=0.8)
    for name, default in {"seq_len": 128, "max_new_tokens": -1, "num_bos": 0, "cpu_threads": -1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    import executorch
    import torch
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
    from executorch.extension.pybindings import _C

    # The Python modules around _C and these libraries import the exporter too, which takes several seconds.
    for folder in ("kernels/quantized", "extension/llm/custom_ops"):
        for library in Path(next(iter(executorch.__path__)), folder).glob("lib*_aot_lib.*"):
            torch.ops.load_library(str(library))
    if flags.cpu_threads > 0:
        _C._unsafe_reset_threadpool(flags.cpu_threads)
    settings = {name: getattr(flags, name) for name in ("temperature", "seq_len", "max_new_tokens", "num_bos")}
    prompt = Path(flags.prompt_file).read_bytes() if flags.prompt_file else os.fsencode(flags.prompt)
    try:
        runner = TextLLMRunner(flags.model_path, flags.tokenizer_path, flags.data_paths)
        runner.generate(prompt, GenerationConfig(**settings))
    except RuntimeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
