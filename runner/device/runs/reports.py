"""A validation's outcomes as a table, as JSON and as JUnit XML."""

import json
import re
from collections import Counter
from dataclasses import asdict
from xml.etree import ElementTree

from runner.device.runs.validate import Outcome
from runner.sizes import spell_bytes

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def as_table(target: str, outcomes: list[Outcome]) -> str:
    rows = [
        ("", "case", "model", "prompt", "new", "prefill/s", "decode/s", "first token", "peak memory"),
        *map(_row, outcomes),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row, outcome in zip(rows, [None, *outcomes], strict=True):
        cells = (cell.ljust(widths[at]) if at < 3 else cell.rjust(widths[at]) for at, cell in enumerate(row))
        lines.append("  ".join(cells))
        if outcome:
            lines += [" " * (widths[0] + 2) + remark for remark in (*_problems(outcome), *outcome.notes)]
    passed = sum(outcome.status == "pass" for outcome in outcomes)
    return "\n".join([*lines, f"{passed} of {len(outcomes)} passed on {target}", ""])


def as_json(target: str, outcomes: list[Outcome]) -> str:
    cases = [{"status": outcome.status, **asdict(outcome)} for outcome in outcomes]
    ok = all(outcome.status == "pass" for outcome in outcomes)
    return json.dumps({"target": target, "ok": ok, "cases": cases}, indent=2) + "\n"


def as_junit(target: str, outcomes: list[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {"tests": len(outcomes), "failures": counts["fail"], "errors": counts["error"]}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {key: str(count) for key, count in totals.items()}, name=target)
    for outcome in outcomes:
        case = ElementTree.SubElement(
            suite, "testcase", classname=outcome.model, name=outcome.name, time=str(outcome.seconds)
        )
        if outcome.status != "pass":
            ElementTree.SubElement(case, "error" if outcome.error else "failure", message="; ".join(_problems(outcome)))
        ElementTree.SubElement(case, "system-out").text = outcome.text
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    return _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n')


def _row(outcome: Outcome) -> tuple[str, ...]:
    counts = ("-" if count is None else str(count) for count in (outcome.prompt_tokens, outcome.new_tokens))
    rates = ("-" if rate is None else f"{rate:.1f}" for rate in (outcome.prefill_rate, outcome.decode_rate))
    first_token = "-" if outcome.first_token_ms is None else f"{outcome.first_token_ms:,.0f} ms"
    memory = "-" if outcome.peak_memory is None else spell_bytes(outcome.peak_memory)
    return (outcome.status.upper(), outcome.name, outcome.model, *counts, *rates, first_token, memory)


def _problems(outcome: Outcome) -> list[str]:
    return [*outcome.failures, *filter(None, [outcome.error])]
