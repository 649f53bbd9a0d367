"""The arguments that an app gives LlmModule, proved with the C++ tokenizer before they are reported."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.chat.messages import Message
from runner.device import checks
from runner.device.app import App
from runner.device.cpp_tokenizer import DeviceTokenizer, DeviceTokenizerError
from runner.device.guide.kotlin import conversation_class
from runner.device.guide.pictures import picture_settings, with_picture_class
from runner.device.guide.turns import TurnFormat, read_turn_format
from runner.device.releases import NEWEST, NUM_BOS, Need, oldest_with
from runner.errors import InputError, ModelError
from runner.inspection.vocabulary import RunnerPrompt
from runner.program.format import takes_pictures


def android_settings(app: App, messages: Sequence[Message], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """LlmModule's arguments for these messages, the last of which is the user's. `arguments` go to the template."""
    subject, vocabulary = app.subject, app.subject.vocabulary
    is_raw = vocabulary.template is None and len(messages) == 1
    prompt = _raw_prompt(app, messages[0]["content"]) if is_raw else vocabulary.chat_prompt(messages, arguments)
    room = subject.room_after(prompt)
    needs = _verify(app, prompt)
    kotlin, problem = None, None
    pictures = picture_settings(subject) if takes_pictures(subject.program) else None
    try:
        if is_raw:
            turns: TurnFormat | str = prompt.text.removesuffix(messages[0]["content"])
        else:
            turns = read_turn_format(lambda each: vocabulary.chat_prompt(each, arguments).text, messages[:-1])
        stops = [name for token in sorted(subject.stop_ids) if (name := vocabulary.name_of(token))]
        files, context = len(subject.data_paths), subject.convention.context
        kotlin = conversation_class(turns, context=context, stops=stops, data_files=files, num_bos=prompt.num_bos)
        if pictures and isinstance(turns, TurnFormat):
            kotlin = with_picture_class(kotlin, subject, pictures, turns, stops)
    except (ModelError, InputError) as error:
        problem = f"There is no snippet for later turns, because {str(error).rstrip('.')}."
    return {
        "model_path": str(subject.program.path),
        "tokenizer_path": str(app.tokenizer),
        "data_paths": list(map(str, subject.data_paths)),
        "prompt": prompt.text,
        "prompt_tokens": len(prompt.ids),
        "num_bos": prompt.num_bos,
        "num_eos": 0,
        "seq_len": app.seq_len(prompt, room),
        "seq_len_counts_prompt": app.seq_len_counts_prompt(),
        "reset_context": True,
        "oldest_release": str(oldest_with([*needs, *[Need(NUM_BOS, "numBos")] * prompt.num_bos])),
        "pictures": pictures,
        "kotlin": kotlin,
        "kotlin_problem": problem,
    }


def _raw_prompt(app: App, text: str) -> RunnerPrompt:
    """With its BOS spelt out where that gives the same ids, since the oldest LlmModule cannot be asked to add one."""
    vocabulary = app.subject.vocabulary
    prompt = vocabulary.raw_prompt(text)
    if not prompt.num_bos or (app.release or NEWEST) >= NUM_BOS:
        return prompt
    spelt = vocabulary.raw_prompt("".join(vocabulary.name_of(token) or "" for token in vocabulary.added_bos) + text)
    if spelt.num_bos or spelt.ids != prompt.ids:
        raise ModelError(f"LlmModule cannot add this model's BOS in ExecuTorch {app.release}. Use {NUM_BOS} or later.")
    return spelt


def _verify(app: App, prompt: RunnerPrompt) -> list[Need]:
    """Nothing is printed for an app to copy unless the C++ tokenizer is right with it. Returns `app.needs()`."""
    try:
        with DeviceTokenizer(app.tokenizer) as device:
            verdicts = [checks.check_encoding(app.subject, device), checks.check_prompt_ids(prompt, device)]
    except DeviceTokenizerError as error:
        raise ModelError(f"{app.tokenizer} is no use to an app. {error}. {checks.FIX}") from None
    needs = app.needs()
    for verdict in (*verdicts, checks.check_release(app, needs)):
        if verdict.status == "fail":
            raise ModelError(f"An app would go wrong with {app.tokenizer}: {verdict.detail}. {verdict.remedy}")
    return needs
