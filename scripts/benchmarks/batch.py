"""A classification job through `llama-main batch`, against a loop over the Python API."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click

_LABELS = {
    "billing": "charges, invoices, refunds, discounts, taxes and ways to pay",
    "delivery": "where a parcel is, when it will come, a wrong address and parcels that were lost or left outside",
    "product": "how a thing works, its size or colour, missing parts, and things that came broken or stopped working",
    "account": "signing in, passwords, changing an address or a name, newsletters and closing an account",
    "other": "thanks, job applications, advertising and whatever fits none of the labels above",
}
_THINGS = ("kettle", "lamp", "rucksack", "keyboard", "blanket", "bicycle pump", "radio", "frying pan", "tent", "chair")
_MESSAGES = (
    "I was charged twice for the {thing}.",
    "My {thing} has not come after {number} days.",
    "The {thing} broke within {number} hours.",
    "I cannot sign in to review my {thing}.",
    "Can I get an invoice for order {number}?",
    "Does the {thing} come in green?",
    "Thanks, the {thing} is lovely!",
    "Where is parcel {number}?",
)
_SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": list(_LABELS)}},
    "required": ["label"],
    "additionalProperties": False,
}
_MAX_TOKENS = 16
# It uses only what the first release had, so that it runs in any checkout.
_LOOP = """
import json, sys, runner
job = json.load(sys.stdin)
with runner.load(job["model"], threads=job["threads"]) as model:
    for line in job["lines"]:
        messages = [{"role": "system", "content": job["system"]}, {"role": "user", "content": line}]
        print(json.dumps(model.chat(messages, **job["options"]).text))
"""


class _Seconds(NamedTuple):
    wall: float
    cpu: float  # with one thread, other programs hardly change this

    def __str__(self) -> str:
        return f"{self.wall:.1f} s ({self.cpu:.1f} s of CPU)"


@click.command("batch", context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--threads", type=int, default=2)
@click.option("--lines", "count", type=click.IntRange(1), default=200)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--answer", type=click.Choice(["json", "word"]), default="json", help="An object, or the bare label.")
@click.option("--peer", type=click.Path(exists=True, file_okay=False), help="A built checkout for the loop to use.")
@click.option("--peer-cache", type=click.Path(file_okay=False), help="LLAMA_MAIN_CACHE for that checkout.")
def command(
    model: str, threads: int, count: int, rounds: int, answer: str, peer: str | None, peer_cache: str | None
) -> None:
    """Time both as whole processes, in turns, after one line each to export the model and warm the disk's cache."""
    generator = random.Random(0)
    lines = [_message(generator) for _ in range(count)]
    own = {"PYTHONPATH": peer, "LLAMA_MAIN_CACHE": peer_cache}
    environment = os.environ | {name: os.path.abspath(value) for name, value in own.items() if value}
    ratios = []
    for number, part in enumerate([lines[:1], *[lines] * rounds]):
        loop_seconds, expected = _loop(model, threads, part, answer, environment)
        batch_seconds, replies = _batch(model, threads, part, answer)
        if number:
            ratios.append((batch_seconds.wall / loop_seconds.wall, batch_seconds.cpu / loop_seconds.cpu))
            same = sum(ours == theirs for ours, theirs in zip(replies, expected, strict=True))
            click.echo(f"  batch {batch_seconds}, loop {loop_seconds}; {same} of {count} replies agree")
    wall, cpu = map(statistics.median, zip(*ratios, strict=True))
    click.echo(f"batch: {count} lines take {wall:.2f} of the loop's time and {cpu:.2f} of its CPU (median of {rounds})")


def _message(generator: random.Random) -> str:
    return generator.choice(_MESSAGES).format(thing=generator.choice(_THINGS), number=generator.randrange(2, 60))


def _system_prompt(answer: str) -> str:
    """Rules and examples, of about 600 tokens."""
    rules = "\n".join(f"- {label}: for messages about {scope}." for label, scope in _LABELS.items())
    labels = ("billing", "delivery", "product", "account", "billing", "product", "other", "delivery")
    examples = "\n".join(
        f"{message.format(thing=thing, number=99)} -> {json.dumps({'label': label}) if answer == 'json' else label}"
        for thing in ("sofa", "printer", "watch")
        for message, label in zip(_MESSAGES, labels, strict=True)
    )
    return f"You sort the messages that customers send to a shop. Give each one label.\n{rules}\nExamples:\n{examples}"


def _loop(
    model: str, threads: int, lines: list[str], answer: str, environment: dict[str, str]
) -> tuple[_Seconds, list[str]]:
    constraint = {"json_schema": _SCHEMA} if answer == "json" else {"regex": "|".join(_LABELS)}
    options = {"max_tokens": _MAX_TOKENS, "temperature": 0, **constraint}
    job = {"model": model, "threads": threads, "lines": lines, "system": _system_prompt(answer), "options": options}
    seconds, printed = _timed(["-P", "-c", _LOOP], json.dumps(job), environment)
    return seconds, list(map(json.loads, printed))


def _batch(model: str, threads: int, lines: list[str], answer: str) -> tuple[_Seconds, list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        schema, source, output = (Path(folder, name) for name in ("schema.json", "in.jsonl", "out.jsonl"))
        schema.write_text(json.dumps(_SCHEMA))
        source.write_text("".join(json.dumps({"prompt": line}) + "\n" for line in lines))
        flags = ["--system", _system_prompt(answer), "--max-tokens", _MAX_TOKENS, "--temperature", 0]
        flags += ["--json-schema", schema] if answer == "json" else ["--regex", "|".join(_LABELS)]
        arguments = ["-m", "runner", "batch", model, source, "-o", output, "--threads", threads, *flags]
        seconds, _ = _timed(list(map(str, arguments)), "", dict(os.environ))
        bodies = [json.loads(line)["response"]["body"] for line in output.read_bytes().splitlines()]
    return seconds, [body["choices"][0]["message"]["content"] for body in bodies]


def _timed(arguments: list[str], stdin: str, environment: dict[str, str]) -> tuple[_Seconds, list[str]]:
    started, used = time.perf_counter(), _cpu_of_children()
    done = subprocess.run([sys.executable, *arguments], input=stdin, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"A run failed: {done.stderr.strip()[-500:]}")
    return _Seconds(time.perf_counter() - started, _cpu_of_children() - used), done.stdout.splitlines()


def _cpu_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system
