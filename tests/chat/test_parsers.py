# ruff: noqa: E501
import json
import random

import pytest

from runner.chat.calls import HermesCalls, Llama3Calls
from runner.chat.reasoning import ReasoningParser
from runner.chat.tools import check_tools
from tests.chat.support import ADD, WEATHER

TOOLSET = check_tools([WEATHER, ADD], None, True)
OSLO = '{"name": "w", "arguments": {"city": "Oslo"}}'


def cuts(text):
    """Whole, by characters, and at random."""
    yield [text]
    yield list(text)
    generator = random.Random(text)
    for _ in range(5):
        points = sorted(generator.choices(range(len(text) + 1), k=4))
        yield [text[start:end] for start, end in zip([0, *points], [*points, len(text)], strict=True)]


def reason(parts, opened=False):
    parser = ReasoningParser(opened)
    return tuple(map("".join, zip(*map(parser.push, parts), parser.flush(), strict=True)))


def parse(form, parts):
    parser = form(TOOLSET)
    steps = [*map(parser.push, parts), parser.flush()]
    functions = [call["function"] for _, calls in steps for call in calls]
    return "".join(text for text, _ in steps), [(each["name"], json.loads(each["arguments"])) for each in functions]


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\nA\n\nB\n</think>\n\nC\n", False, ("A\n\nB", "C\n")),
        ("\n<think></think>C", False, ("", "C")),
        ("A < B</think> C </think>", True, ("A < B", "C </think>")),
        ("<think>cut off </thi", False, ("cut off </thi", "")),
        (" Use <think> tags</think>", False, ("", " Use <think> tags</think>")),
        ("<thin", False, ("", "<thin")),
        ("  ", False, ("", "  ")),
    ],
)
def test_reasoning(text, opened, expected):
    for parts in cuts(text):
        assert reason(parts, opened) == expected


@pytest.mark.parametrize(
    ("form", "text", "shown", "calls"),
    [
        (HermesCalls, f"<tool_call>\n{OSLO}\n</tool_call>\n", "", [("w", {"city": "Oslo"})]),
        (HermesCalls, f"Sure.\n<tool_call>{OSLO}</tool_call>\n<tool_call>{OSLO}", "Sure.", [("w", {"city": "Oslo"})] * 2),
        (HermesCalls, '<tool_call>{"name": "w", "arguments": {"a": "\\"</tool_call>"}}</tool_call>', "", [("w", {"a": '"</tool_call>'})]),
        (HermesCalls, '<tool_call>{"name": "add", "arguments": "{\\"n\\": 1}"}</tool_call>', "", [("add", {"n": 1})]),
        (HermesCalls, f"<tool_call>oops</tool_call><tool_call>{OSLO}</tool_call>", "<tool_call>oops</tool_call>", [("w", {"city": "Oslo"})]),
        (HermesCalls, 'A <tool_call>\n{"name": "w", "argu', None, []),
        (HermesCalls, '<tool_call>{"name": "unknown"}</tool_call>', None, []),
        (HermesCalls, '<tool_call>{"name": "add", "arguments": {"n": NaN}}</tool_call>', None, []),
        (HermesCalls, "a <tool b \n", None, []),
        (Llama3Calls, ' {"name": "add", "parameters": {"n": 1}}', "", [("add", {"n": 1})]),
        (Llama3Calls, '{"type": "function", "name": "add", "parameters": {}}; {"name": "w"}', "", [("add", {}), ("w", {})]),
        (Llama3Calls, '{"name": "Ada", "born": 1815}', None, []),
        (Llama3Calls, 'Write {"name": "add", "parameters": {}}', None, []),
    ],
)  # fmt: skip
def test_calls(form, text, shown, calls):
    for parts in cuts(text):
        assert parse(form, parts) == (text if shown is None else shown, calls)


CITY = [("w", {"city": "Oslo"})]


@pytest.mark.parametrize(
    ("written", "calls"),
    [
        ('{"type": "function", "function": "w", "parameters": {"city": "Oslo"}}', CITY),
        ('{"id": "1", "type": "function", "function": {"name": "w", "arguments": "{\\"city\\": \\"Oslo\\"}"}}', CITY),
        ('{"tool_calls": [{"function": {"name": "w", "arguments": {"city": "Oslo"}}}]}', CITY),
        ('{"arguments": {"city": "Oslo"}, "name": "functions.W"}', CITY),
        ('{"tool": "w", "args": {"city": "Oslo"}}', CITY),
        ("{'name': 'w', 'arguments': {'city': 'Oslo', 'sure': True, 'when': None,},}", [("w", {"city": "Oslo", "sure": True, "when": None})]),
        ('{name: "w", arguments: {city: "Oslo", sure: true}}', [("w", {"city": "Oslo", "sure": True})]),
        ('{"name": "w", "arguments": {"city": "Os\nlo"}}', [("w", {"city": "Os\nlo"})]),
        ('{"name": "w", "arguments": null}', [("w", {})]),
        (OSLO[:-1], CITY),
        (OSLO + "}", CITY),
        (f"```json\n{OSLO}\n```", CITY),
        (f"[{OSLO}, {OSLO}]", CITY * 2),
        (f"{OSLO}\n{OSLO}", CITY * 2),
        ('[w(city="Oslo"), add(n=-1)]', [*CITY, ("add", {"n": -1})]),
        ('w({"city": "Oslo"})', CITY),
        ('<function=w>{"city": "Oslo"}</function>', CITY),
        ('{"name": "add", "arguments": {"n": 1', []),  # it may have been going to write 12
        ('w("Oslo")', []),
        ("add(n=open('f'))", []),
        ("add(n={1, 2})", []),
        (json.dumps(WEATHER["function"] | {"description": "The weather"}), []),
        (f'[{OSLO}, {{"name": "unknown"}}]', []),
        ("```python\nprint(1)\n```", []),
        ("[" * 5000, []),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_a_call_whose_meaning_is_plain_is_a_call(written, calls):
    tagged = f"<tool_call>\n{written}\n</tool_call>"
    for syntax, text in ((Llama3Calls, written), (HermesCalls, written), (HermesCalls, tagged)):
        for parts in cuts(text) if len(text) < 1000 else [[text]]:
            assert parse(syntax, parts) == ("" if calls else text, calls)


def test_tags_earn_more_benefit_of_doubt():
    flat = '{"name": "w", "city": "Oslo"}'
    assert parse(HermesCalls, [f"<tool_call>{flat}</tool_call>"]) == ("", CITY)
    assert parse(HermesCalls, [flat]) == (flat, [])
    assert parse(HermesCalls, [f"<tool_call>{OSLO}\n<tool_call>{OSLO}</tool_call>"]) == ("", CITY * 2)


def test_text_that_cannot_be_a_call_is_not_held_back():
    for syntax in (HermesCalls, Llama3Calls):
        assert syntax(TOOLSET).push("```python\nprint(") == ("```python\nprint(", [])
        assert syntax(TOOLSET).push("well") == ("well", [])


def test_no_result_depends_on_how_the_text_is_cut():
    generator = random.Random(0)
    atoms = ["<think>", "</think>", "<tool_call>", "</tool_call>", OSLO, " ", "\n", "<", "a", '"', "\\", "{", "</t"]
    atoms += ["}", "```", "[", "]", "w(", ")", "'"]
    for _ in range(1000):
        text = "".join(generator.choices(atoms, k=generator.randrange(10)))
        results = [(reason(parts), parse(HermesCalls, parts), parse(Llama3Calls, parts)) for parts in cuts(text)]
        assert all(result == results[0] for result in results), text
        shown, calls = results[0][1]
        assert calls or shown == text
