"""Whether a llama_main's greedy text is the desktop's, allowing that two CPUs may settle a near-tie differently."""

from dataclasses import dataclass

from runner.device.differences import quoted
from runner.device.runs.llama_main_output import RunOutput
from runner.inspection.model import InspectedModel
from runner.inspection.vocabulary import RunnerPrompt
from runner.validation.agreement import GreedyChoice
from tokenizer import Tokenizer


@dataclass(frozen=True)
class Agreement:
    agrees: bool
    detail: str


def compare_answers(
    subject: InspectedModel, prompt: RunnerPrompt, steps: list[GreedyChoice], output: RunOutput
) -> Agreement:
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
        return Agreement(False, f"it does not stop at {subject.vocabulary.describe_token(steps[-1].token)}")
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


def _is_longer_rival(tokenizer: Tokenizer, step: GreedyChoice, rest: bytes) -> bool:
    taken = tokenizer.token_bytes(step.token)
    pieces = map(tokenizer.token_bytes, step.rivals)
    return any(len(piece) > len(taken) and (taken + rest).startswith(piece) for piece in pieces)
