"""The device's view: what ExecuTorch's own C++ tokenizer and runner make of a model, found by running them."""

from dataclasses import asdict

from runner.device.answers import compare_answers
from runner.device.children import child_command
from runner.device.cpp_tokenizer import DeviceTokenizer, DeviceTokenizerError
from runner.device.differences import compare, quoted
from runner.device.memory import check_memory
from runner.device.runs.llama_main_output import Output, RunFailure
from runner.device.runs.targets import Desktop
from runner.sequences.convention import declared_ids
from runner.validation.agreement import Step
from runner.validation.check import Checker, Checks
from runner.validation.describe import device_limits
from runner.validation.desktop_checks import EXPORT_AGAIN, PROSE
from runner.validation.subject import SAMPLE_QUESTION, Prompt, Subject
from runner.validation.verdicts import Verdict

FIX = "Run `llama-main check MODEL --fix -o DIR`, and give the device DIR as its tokenizer."
_RUN_SECONDS = 900
_SHOWN = 3
_DECODED = "Two words,  café\n\tand 語 🎉"


def device_verdicts(subject: Subject, desktop: Checker, memory: int | None) -> Checks:
    """Each check's name and verdict, as it finishes. `desktop` has finished, and `memory` is a limit in bytes."""
    yield "memory", check_memory(subject, memory)
    try:
        with DeviceTokenizer(subject.vocabulary.device_path) as device:
            yield "device tokenizer", Verdict("pass", f"it loads {device.path}")
            yield "device ids", encoding(subject, device)
            yield "device text", decoding(subject, device)
            yield "device bos", bos(subject, device)
            yield "device stop", stopping(subject, device)
    except DeviceTokenizerError as error:
        yield "device tokenizer", Verdict("fail", str(error), FIX)
        return
    if not desktop.answer:
        return
    if subject.method not in (None, "forward") or len(subject.data_paths) > 1:
        yield "device answer", Verdict("skip", "the wheel's TextLLMRunner takes no method name, and only one data file")
        return
    yield "device answer", answer(subject, desktop.prompt, desktop.answer, desktop.budget)
    yield "device long prompt", long_prompt(subject)


def encoding(subject: Subject, device: DeviceTokenizer) -> Verdict:
    vocabulary = subject.vocabulary
    found = compare(vocabulary.tokenizer, device, [vocabulary.question(SAMPLE_QUESTION).text])
    if found.everyday:
        return Verdict("fail", "; ".join(map(str, found.everyday[:_SHOWN])), FIX, asdict(found))
    if found.rare:
        detail = f"it differs only on rare text: {'; '.join(map(str, found.rare[:_SHOWN]))}"
        return Verdict("warn", detail, "Keep such text out of prompts.", asdict(found))
    return Verdict("pass", f"the same ids on {found.tried} texts", data=asdict(found))


def decoding(subject: Subject, device: DeviceTokenizer) -> Verdict:
    tokenizer = subject.vocabulary.tokenizer
    ids = tokenizer.encode(_DECODED, False)
    ours, theirs = b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace"), device.decode(ids)
    if ours.lstrip() != theirs.lstrip():
        return Verdict("fail", f"it prints {quoted(ours.lstrip())} as {quoted(theirs.lstrip())}", FIX)
    return Verdict("pass", "a token at a time, it prints the same text")


def bos(subject: Subject, device: DeviceTokenizer) -> Verdict:
    prompt = subject.vocabulary.raw_prompt("a")
    if not prompt.num_bos:
        return Verdict("pass", "none is needed: pass --num_bos 0")
    (ids,) = device.encode([prompt.text], prompt.num_bos)
    if (ids or [])[: prompt.num_bos] != prompt.ids[: prompt.num_bos]:
        return Verdict(
            "fail", f"--num_bos {prompt.num_bos} does not add {subject.vocabulary.spell(prompt.ids[0])}", FIX
        )
    return Verdict("pass", f"pass --num_bos {prompt.num_bos} with a raw prompt, and 0 with a chat template's")


def stopping(subject: Subject, device: DeviceTokenizer) -> Verdict:
    """The runner reads get_eos_ids, or else takes its tokenizer's one EOS."""
    spell, end = subject.vocabulary.spell, subject.vocabulary.answer_end_id
    declared = declared_ids(subject.program, "get_eos_ids")
    stops = declared or [device.eos_id]
    detail = f"it stops at {', '.join(map(spell, stops))}"
    if end in stops or (end is None and declared):
        return Verdict("pass", detail, data={"stop_ids": stops})
    if end is None:
        return Verdict(
            "fail", f"{detail}, which is a guess", "Put the model's tokenizer_config.json beside the tokenizer."
        )
    in_model = f"Add {end} to get_eos_ids (for `llama-main export`, to eos_token_id in generation_config.json)."
    remedy = f"{in_model} Then export again." if declared else FIX
    return Verdict(
        "fail", f"{detail}, so it runs past an answer, which ends with {spell(end)}", remedy, {"stop_ids": stops}
    )


def answer(subject: Subject, prompt: Prompt, steps: list[Step], max_tokens: int) -> Verdict:
    try:
        output = _run(subject, prompt, max_tokens)
    except RunFailure as failure:
        return _failed(failure)
    found = compare_answers(subject, prompt, steps, output)
    if not found.agrees:
        return Verdict(
            "fail", found.detail, f"Mend any other failure on the device first. If there is none: {EXPORT_AGAIN}"
        )
    stopped = ", and it stopped at the end of its answer" * (output.new_tokens < max_tokens)
    return Verdict("pass", found.detail + stopped, data={"text": output.text.decode(errors="replace")})


def long_prompt(subject: Subject) -> Verdict:
    """The runner cuts a prompt by get_max_seq_len, whatever the model's input can take."""
    _, context = device_limits(subject.program)
    length = min(subject.convention.chunk + 8, min(context, subject.convention.context) - 2)
    prompt = _prompt_of(subject, length)
    if len(prompt.ids) <= subject.convention.chunk:
        return Verdict("pass", f"one chunk of {subject.convention.chunk:,} tokens holds any prompt")
    try:
        _run(subject, prompt, 1)
    except RunFailure as failure:
        return _failed(failure)
    return Verdict("pass", f"{len(prompt.ids):,} tokens")


def _prompt_of(subject: Subject, length: int) -> Prompt:
    """Prose of at most this many tokens, and within a word of it."""
    tokenizer = subject.vocabulary.tokenizer
    ids = tokenizer.encode(" ".join([PROSE] * (length // 20 + 1)), False)
    room = length - len(subject.vocabulary.added_bos)
    return subject.vocabulary.raw_prompt(tokenizer.decode(ids[: max(room, 1)]))


def _run(subject: Subject, prompt: Prompt, max_tokens: int) -> Output:
    return Desktop(child_command("stock_llama_main"), _RUN_SECONDS, "TextLLMRunner").run(subject, prompt, max_tokens)


def _failed(failure: RunFailure) -> Verdict:
    cause, _, remedy = str(failure).partition(". ")
    # Sending the user to the command that they are running would not help.
    return Verdict("fail", cause, f"{remedy}." if remedy and not remedy.endswith("check`") else EXPORT_AGAIN)
