"""llama-main inspect"""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import click

from runner.cli.inputs import argument_text
from runner.cli.options import file_options
from runner.cli.output import notify, write
from runner.cli.progress import terminal_progress
from runner.device.memory import estimate_memory
from runner.program import xnnpack
from runner.sizes import spell_bytes
from runner.validation.describe import android_settings, describe
from runner.validation.subject import SAMPLE_QUESTION, Prompt, Subject

_LABEL_WIDTH, _TEXT_WIDTH = 14, 100
_Rows = Iterator[tuple[str, str]]


@click.command()
@click.argument("model")
@click.option("--android", is_flag=True, help="Print what an app must pass to ExecuTorch's LlmModule.")
@click.option("--prompt", type=argument_text, metavar="TEXT", help="With --android, the user's message.")
@click.option("--system", type=argument_text, metavar="TEXT", help="With --android, the system prompt.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@file_options
def command(
    model: str, android: bool, prompt: str | None, system: str | None, as_json: bool, loading: dict[str, Any]
) -> None:
    """Describe MODEL without loading its weights. It may be for any backend."""
    if (prompt is not None or system is not None) and not android:
        raise click.UsageError("--prompt and --system need --android.")
    if loading.pop("runtime") != "auto":
        raise click.UsageError("inspect runs nothing, so leave --runtime out.")
    with terminal_progress() as progress:
        subject = Subject.find(model, progress=progress, **loading)
    if loading["tokenizer"]:
        _ = subject.vocabulary  # a .pte may come without a tokenizer, but one that is named has to load
    notify(*subject.notices)
    report = (
        android_settings(subject, _prompt(subject, prompt or SAMPLE_QUESTION, system)) if android else describe(subject)
    )
    memory = estimate_memory(subject)
    if as_json:
        write(json.dumps(report if android else report | {"memory": memory.data()}) + "\n")
        return
    for label, text in _android_rows(report) if android else [*_rows(report), ("memory", str(memory))]:
        write(f"{label:<{_LABEL_WIDTH}}" + text.replace("\n", "\n" + " " * _LABEL_WIDTH) + "\n")


def _prompt(subject: Subject, question: str, system: str | None) -> Prompt:
    if system is None:
        return subject.vocabulary.question(question)
    return subject.vocabulary.chat_prompt(
        [{"role": "system", "content": system}, {"role": "user", "content": question}]
    )


def _rows(report: dict[str, Any]) -> _Rows:
    yield "file", f"{report['path']} ({spell_bytes(report['bytes'])})"
    if report["needs_data_files"]:
        yield "data files", ", ".join(report["data_paths"]) or "needed, but none was given (--data-paths)"
    origin = [value for key in ("source", "quant") for value in report["metadata"].get(f"get_llama_main_{key}", ())]
    yield "exporter", ", ".join(map(str, filter(None, [report["exporter"], *origin])))
    if generation := report["generation"]:
        yield "convention", generation["convention"]
        yield "context", f"{generation['context']:,} tokens. {generation['context_note'] or ''}".strip(" .")
        yield "chunk", f"{generation['chunk']:,} tokens in one call"
        yield "vocabulary", f"{generation['vocab_size']:,}"
    else:
        yield "convention", report["problem"]
    yield "methods", "\n".join(_signature(name, method) for name, method in report["methods"].items()) or "none"
    elsewhere = " (not for this CPU)" if set(report["delegates"]) - {xnnpack.BACKEND} else ""
    yield "delegates", (", ".join(report["delegates"]) or "none") + elsewhere
    yield "operators", _operators(report["operators"])
    yield "quantization", "\n".join(report["quantization"]) or "none that can be seen"
    yield "stop ids", _stop_ids(report["stop_ids"])


def _signature(name: str, method: dict[str, Any]) -> str:
    def spell(spec: dict[str, Any] | None) -> str:
        return f"{spec['dtype']} {'up to ' * spec['dynamic']}{list(spec['shape'])}" if spec else "a non-tensor"

    inputs, outputs = (", ".join(map(spell, method[side])) for side in ("inputs", "outputs"))
    return textwrap.fill(f"{name}({inputs}) -> {outputs}", _TEXT_WIDTH, subsequent_indent="  ", max_lines=3)


def _operators(operators: dict[str, list[str]]) -> str:
    groups = defaultdict(list)
    for name, runtimes in operators.items():
        groups[" and ".join(runtimes) or "no runtime here"].append(name)
    lines = (f"on {runtimes}: {', '.join(names)}" for runtimes, names in groups.items())
    return "\n".join(textwrap.fill(line, _TEXT_WIDTH, subsequent_indent="  ") for line in lines) or "none"


def _stop_ids(found: dict[str, Any]) -> str:
    def spell(ids: list[int]) -> str:
        return ", ".join(f"{token} {found['names'].get(token) or ''}".strip() for token in ids) or "none"

    beside = "no tokenizer was read" if found["tokenizer"] is None else spell(found["tokenizer"])
    return f"in the file: {spell(found['model'])}\nwith the tokenizer: {beside}"


def _android_rows(settings: dict[str, Any]) -> _Rows:
    yield "modulePath", settings["model_path"]
    yield "tokenizerPath", settings["tokenizer_path"]
    if settings["data_paths"]:
        yield "dataFiles", ", ".join(settings["data_paths"])
    yield "prompt", json.dumps(settings["prompt"], ensure_ascii=False)  # which is also a Java string literal
    yield "numBos", str(settings["num_bos"])
    yield "numEos", str(settings["num_eos"])
    tokens = settings["prompt_tokens"]
    rule = (
        f"the prompt's {tokens} tokens count in it"
        if settings["seq_len_counts_prompt"]
        else f"the context less the prompt's {tokens} tokens, or it overruns the cache"
    )
    yield "seqLen", f"{settings['seq_len']} at most: {rule}"
    yield "echo", "false"
