"""The results as a JSON file that later runs add to, and as a Markdown table that holds each against its target."""

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from runner.validation.bench import Machine

from ._measures import LLAMA_CPP, OURS, STOCK, Row

# measure: its title, to be filled from a row's details, and its unit
TITLES = {
    "prefill": ("Prefill of {tokens:,} tokens", "tokens/s"),
    "decode": ("Decode of {tokens:,} tokens", "tokens/s"),
    "depth": ("Decode at depth {depth:,}", "tokens/s"),
    "foreign_prefill": ("Another exporter's file: prefill of {tokens:,}", "tokens/s"),
    "foreign_decode": ("Another exporter's file: decode of {tokens:,}", "tokens/s"),
    "start": ("Warm start to first token", "s"),
    "memory": ("Peak memory at {tokens:,} tokens", "MB"),
    "deep_memory": ("Peak memory at {tokens:,} tokens", "MB"),
    "context": ("Peak memory, context of {long:,} unused", "MB"),
    "python": ("Python's share of a step", "%"),
    "speculation_quote": ("Speculation, quoting the prompt", "tokens/s"),
    "speculation_other": ("Speculation, other text", "tokens/s"),
}
_METHOD = """\
Each cell is the median, with the range and the number of rounds. The engines of a row took turns in one run, with the
same threads, after a warm-up.

- **llama-main** is timed through its generate loop, greedy choice and detokenizing included, with no speculation
  except in those rows. GB/s is the weights that one step reads, times the rate.
- **llama.cpp** is `llama-bench` with its defaults, which times the model's calls alone and has a 16-bit cache. Above
  1 GB its prefill is warmed with 32 tokens, not the whole prompt. Its start ends with the prefill of 4 tokens.
- **stock** is ExecuTorch's `TextLLMRunner`, through the Python bindings of its wheel. Its start includes importing
  torch, which ExecuTorch's C++ `llama_main` does not do. A † marks it on llama-main's export, not on its own.
- **Memory** is the peak resident set, mapped weights included. At depth, the copy of the cache that `llama-bench`
  keeps between rounds is taken off llama.cpp's figure.
- **Speculation** is timed on a greedy, word-for-word quotation of the prompt, and on sampled prose with a fixed seed.
- **Python's share** is all the time of a streamed, greedy step that is outside the compiled host's `run`.
"""


@dataclass
class Results:
    machine: Machine
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            return cls(Machine(**saved["machine"]), [Row(**row) for row in saved["rows"]])
        except (ValueError, KeyError, TypeError) as error:
            raise click.ClickException(f"{path} is not this benchmark's results. Give another folder.") from error

    def add(self, row: Row) -> None:
        """A new row replaces the whole of an old one, so that no ratio spans two runs."""
        places = [at for at, old in enumerate(self.rows) if (old.measure, old.model) == (row.measure, row.model)]
        if places:
            self.rows[places[0]] = row
        else:
            self.rows.append(row)

    def of(self, measure: str) -> list[Row]:
        return [row for row in self.rows if row.measure == measure]

    def as_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"


def describe(machine: Machine) -> str:
    return f"{machine.cpu}, {machine.threads} threads, {machine.instruction_set} kernels"


def title(row: Row) -> str:
    template, unit = TITLES[row.measure]
    return f"{template.format(**row.details)} ({unit})"


def figure(value: float) -> str:
    """Three significant digits, or all of a larger number's."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def judge(row: Row) -> list[tuple[str, str, bool | None]]:
    """For each target that the row has the samples for: what was measured, the target, and whether it is met."""
    median = {name: statistics.median(samples) for name, samples in row.samples.items()}
    ours, measure = median[OURS], row.measure

    def ratio(peer: str, target: float, *, at_most: bool = False) -> list[tuple[str, str, bool | None]]:
        if peer not in median:
            return []
        times = ours / median[peer]
        met = times <= target if at_most else times >= target
        return [(f"{times:.3g}x {peer}", f"{'at most ' * at_most}{target:g}x", met)]

    def excess(peer: str, target: float, called: str) -> list[tuple[str, str, bool | None]]:
        if peer not in median:
            return []
        return [
            (f"{ours - median[peer]:+,.0f} MB on {called}", f"at most +{target:g} MB", ours - median[peer] <= target)
        ]

    if measure in ("prefill", "depth"):
        return ratio(LLAMA_CPP, 2)
    if measure == "decode":
        return [_or_bandwidth(row, ours, *found) for found in ratio(LLAMA_CPP, 1.5)]
    if measure.startswith("foreign_"):
        return ratio(STOCK, 2 if measure == "foreign_prefill" else 1.3)
    if measure == "start":
        rival = ratio(LLAMA_CPP, 1, at_most=True)  # a target only where loading outweighs starting Python
        rival = rival if row.details["large"] else [(measured, "none", None) for measured, _, _ in rival]
        return rival + ratio(STOCK, 0.1, at_most=True)
    if measure.endswith("memory"):
        return excess(LLAMA_CPP, 100, LLAMA_CPP)
    if measure == "context":
        return excess("short", 5, f"a context of {row.details['short']:,}")
    if measure == "python":
        return [(f"{ours:.2g}%", "under 3%", ours < 3)]
    same = row.details["same_text"]
    [(measured, target, met)] = ratio("plain", 1.8 if measure == "speculation_quote" else 0.97)
    text = f"{measured} ({figure(median['plain'])}), {'the same' if same else 'different'} text"
    return [(text, f"{target}, the same text", met and same)]


def _or_bandwidth(row: Row, rate: float, measured: str, target: str, met: bool | None) -> tuple[str, str, bool | None]:
    used, available = rate * row.details["step_bytes"] / 1e9, row.details["read_gb_per_second"]
    measured += f", {used:.1f} of {available:.1f} GB/s ({used / available:.0%})"
    return measured, f"{target} or 85%", met or used >= 0.85 * available


def _cell(row: Row, engine: str) -> str:
    if not (samples := row.samples.get(engine)):
        return ""
    spread = f" ({figure(min(samples))} to {figure(max(samples))}; {len(samples)})" if len(samples) > 1 else ""
    mark = " †" if engine == STOCK and row.details["stock_file"] == OURS else ""
    return figure(statistics.median(samples)) + spread + mark


def table(results: Results) -> str:
    lines = [["Measure", "Model", OURS, LLAMA_CPP, STOCK, "Result", "Target", "Met"], ["---"] * 8]
    for row in (row for measure in TITLES for row in results.of(measure)):
        verdicts = [(what, target, {True: "yes", False: "**no**", None: "-"}[met]) for what, target, met in judge(row)]
        columns = ["; ".join(verdict[column] for verdict in verdicts) for column in range(3)]
        lines.append([title(row), row.model, *(_cell(row, engine) for engine in (OURS, LLAMA_CPP, STOCK)), *columns])
    body = "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
    files = "".join(f"- **{row.model}** files: {_sizes(row)}.\n" for row in results.of("prefill"))
    return f"{describe(results.machine)}.\n\n{body}\n\n{_METHOD}{files}"


def _sizes(row: Row) -> str:
    return ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in row.details["file_bytes"].items())
