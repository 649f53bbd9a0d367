"""Whether another runner's greedy text is the desktop's, allowing that two CPUs may settle a near-tie differently."""

from dataclasses import dataclass

import numpy as np

from runner.generation import Session
from runner.validation.describe import is_float32
from runner.validation.differences import quoted
from runner.validation.llama_main_output import Output
from runner.validation.subject import Prompt, Subject
from tokenizer import Tokenizer

# How far two right implementations' logits may be apart, in standard deviations of those logits. In float32 only the
# order of sums differs; with 8-bit activations or 16-bit floats that order also moves values across rounding steps.
_FLOAT32_NOISE, _ROUNDED_NOISE = 0.002, 0.15


@dataclass(frozen=True)
class Step:
    token: int
    rivals: list[int]  # those within the noise of it


@dataclass(frozen=True)
class Agreement:
    agrees: bool
    detail: str


def noise_of(subject: Subject) -> float:
    return _FLOAT32_NOISE if is_float32(subject) else _ROUNDED_NOISE


def _step(logits: np.ndarray, noise: float) -> Step:
    best = int(logits.argmax())
    close = np.flatnonzero(logits >= logits[best] - noise * logits[np.isfinite(logits)].std())
    return Step(best, [token for token in close.tolist() if token != best])


def greedy(subject: Subject, session: Session, ids: list[int], max_tokens: int) -> list[Step]:
    """The desktop's answer, with its stop token if it reaches one."""
    noise, stop_ids, size = noise_of(subject), subject.stop_ids, subject.vocabulary.tokenizer.vocab_size
    steps: list[Step] = []
    while len(steps) < min(max_tokens, session.context - len(ids)) and not (steps and steps[-1].token in stop_ids):
        logits = session.logits([*ids, *(step.token for step in steps)], reuse=bool(steps))
        steps.append(_step(logits[:size], noise))
    return steps


def compare_answers(subject: Subject, prompt: Prompt, steps: list[Step], output: Output) -> Agreement:
    if output.prompt_tokens != len(prompt.ids):
        counts = f"{output.prompt_tokens} tokens, and the desktop {len(prompt.ids)}"
        return Agreement(False, f"its tokenizer makes the prompt {counts}")
    tokenizer, rest = subject.vocabulary.tokenizer, output.text
    for count, step in enumerate(steps):
        after = _after(tokenizer, step.token, rest) if count < output.new_tokens else None
        if after is None:
            # A token also matches the start of a longer one, so the parting may lie one step back.
            if step.rivals or (count and steps[count - 1].rivals):
                tied = any(_after(tokenizer, rival, rest) is not None for rival in step.rivals)
                if tied or (count and _is_longer_rival(tokenizer, steps[count - 1], rest)):
                    return Agreement(True, f"the same text up to a near-tie at token {count + 1}")
            ours, theirs = (
                tokenizer.decode([later.token for later in steps[count:]], False),
                rest.decode(errors="replace"),
            )
            return Agreement(False, f"from token {count + 1} it says {quoted(theirs)}, and the desktop {quoted(ours)}")
        rest = after
    if output.new_tokens > len(steps) > 1:  # the C++ runner never stops at the first token, whatever it is
        return Agreement(False, f"it does not stop at {subject.vocabulary.spell(steps[-1].token)}")
    return Agreement(True, f"the same {len(steps)} tokens")


def _after(tokenizer: Tokenizer, token: int, printed: bytes) -> bytes | None:
    """What follows the token at the start of `printed`, in any of the ways that a llama_main prints one."""
    piece, name = tokenizer.token_bytes(token), tokenizer.id_to_token(token) or ""
    spellings = [piece or name.encode(), name.encode()]  # its SentencePiece prints <0xF0> as that
    if name in tokenizer.special_tokens:
        spellings.append(b" ")  # and a control token as a space
    if len(piece) == 1 and not (b" " <= piece <= b"~" or piece.isspace()):
        spellings.append(b"")  # it drops a lone byte that is not printable
    return next((printed[len(each) :] for each in spellings if printed.startswith(each)), None)


def _is_longer_rival(tokenizer: Tokenizer, step: Step, rest: bytes) -> bool:
    taken = tokenizer.token_bytes(step.token)
    pieces = map(tokenizer.token_bytes, step.rivals)
    return any(len(piece) > len(taken) and (taken + rest).startswith(piece) for piece in pieces)
