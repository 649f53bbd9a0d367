"""One greedy reply from the wheel's MultimodalRunner, the C++ loop that LlmModule runs for a model with pictures."""

import argparse
import os
import sys

import numpy as np
import torch
from wheels import load_llm_runner, load_runtime


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("model_path", "tokenizer_path"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--tiles", help="A .npy file of them.")
    parser.add_argument(
        "--text", type=os.fsencode, action="append", help="One before each tile, and one after the last."
    )
    for name in ("seq_len", "cpu_threads"):
        parser.add_argument(f"--{name}", type=int)
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    runtime, llm = load_runtime(), load_llm_runner()
    if flags.cpu_threads > 0:
        runtime._unsafe_reset_threadpool(flags.cpu_threads)
    inputs = [llm.make_text_input(flags.text[0])]
    for tile, text in zip(torch.from_numpy(np.load(flags.tiles)), flags.text[1:], strict=True):
        inputs += [llm.make_image_input(tile), llm.make_text_input(text)]
    try:
        runner = llm.MultimodalRunner(flags.model_path, flags.tokenizer_path)
        runner.generate(inputs, llm.GenerationConfig(temperature=0, seq_len=flags.seq_len))
    except RuntimeError as error:
        sys.exit(str(error))
