"""What quantization cost: a model's predictions on a text, held against those of its checkpoint in fp32."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from runner.errors import InputError, ModelError
from runner.generation import Engine, Session
from runner.program import read_program
from runner.sources import Progress, resolve

SAMPLE = Path(__file__).with_name("fidelity.txt")
WINDOW = 512  # tokens; as in llama.cpp's perplexity tool, the first half of each window is only context
MIN_TOKENS = 4
FLOOR = -100.0  # the log-probability given to a token that a pruned model rules out, to keep the means finite


@dataclass(frozen=True)
class Fidelity:
    tokens: int  # how many predictions were compared
    perplexity: float
    reference_perplexity: float
    mean_kl: float  # KL(reference || model), in nats
    mean_kl_error: float  # its standard error, taking the tokens as independent
    top1_agreement: float  # the share of predictions where both favour the same token


def measure_fidelity(
    engine: Engine, checkpoint: str | PathLike[str], text: str | None = None, *, progress: Progress | None = None
) -> Fidelity:
    """Compare with a checkpoint (a folder or a Hub name), which is exported in fp32 into the cache."""
    ids = engine.tokenizer.encode(SAMPLE.read_text("utf-8") if text is None else text, add_special_tokens=False)
    if len(ids) < MIN_TOKENS:
        raise InputError(f"The text has {len(ids)} tokens, too few to compare models on. Give a few hundred words.")
    program = read_program(resolve(checkpoint, quant="fp32", progress=progress).program)
    if program.metadata.get("get_llama_main_quant") != ["fp32"]:
        raise ModelError(f"{checkpoint} is not an fp32 reference. Give the Hugging Face checkpoint.")
    with closing(Session(program)) as reference:
        model = engine.session
        if model.vocab_size != reference.vocab_size or max(ids) >= model.vocab_size:
            raise ModelError(
                f"{checkpoint} has {reference.vocab_size:,} tokens, the model {model.vocab_size:,} and its tokenizer "
                f"{engine.tokenizer.vocab_size:,}. Give the checkpoint and the tokenizer that the model came from."
            )
        length = min(WINDOW, model.capacity, reference.capacity)
        windows = cut_windows(ids, length, engine.tokenizer.encode("")[:1])
        return compare((window, predict(reference, window), predict(model, window)) for window in windows)


def cut_windows(ids: Sequence[int], length: int, opening: Sequence[int]) -> list[list[int]]:
    """Each window starts with `opening`: the BOS token, if the model has one."""
    step = length - len(opening)
    windows = [[*opening, *ids[start : start + step]] for start in range(0, len(ids), step)]
    return [window for window in windows if len(window) >= min(MIN_TOKENS, length)]


def scored_tokens(window: list[int]) -> list[int]:
    """The tokens whose prediction counts."""
    return window[min(len(window) // 2 + 1, len(window) - 1) :]


def predict(session: Session, window: list[int]) -> np.ndarray:
    """Log-probabilities [tokens, vocabulary] for the place of each scored token."""
    split = len(window) - len(scored_tokens(window)) - 1
    logits = np.concatenate(list(session.all_logits(window[:-1], split)))
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return np.maximum(logits, FLOOR, out=logits)


def compare(predictions: Iterable[tuple[list[int], np.ndarray, np.ndarray]]) -> Fidelity:
    """Sum up windows, each with the reference's predictions and the model's."""
    rows = [
        (actual[token], expected[token], np.exp(expected) @ (expected - actual), expected.argmax() == actual.argmax())
        for window, reference, model in predictions
        for token, expected, actual in zip(scored_tokens(window), reference, model, strict=True)
    ]
    likelihood, reference_likelihood, kl, agrees = np.array(rows, np.float64).T
    return Fidelity(
        tokens=len(rows),
        perplexity=math.exp(-likelihood.mean()),
        reference_perplexity=math.exp(-reference_likelihood.mean()),
        mean_kl=max(0.0, float(kl.mean())),
        mean_kl_error=float(kl.std()) / math.sqrt(len(rows)),
        top1_agreement=float(agrees.mean()),
    )
