"""Streamed Markdown, on an emulated terminal."""

import io
import random

import pyte
import pytest
from rich.console import Console

from runner.cli import markdown

WIDTH = 32
BLOCKS = [
    "# A title",
    "Some **bold** and `code` words that run on past the edge of a narrow window.",
    "Roses are red,\nviolets are blue.",
    "1. one\n2. two\n   - nested\n\n3. three",
    "```python\n" + "\n\n".join(f"x = {number}" for number in range(9)) + "\n```",
    "> quoted",
    "| a | b |\n|---|---|\n| 1 | 2 |",
    "word " * 80,
    "---",
]


@pytest.fixture(autouse=True)
def a_frame_for_each_piece(monkeypatch):
    monkeypatch.setattr(markdown, "_FRAME_SECONDS", 0)


def screen_after(parts, closed=True):
    """The lines that have scrolled away, and those on a screen of 10."""
    file = io.StringIO()
    stream = markdown.MarkdownStream(Console(file=file, force_terminal=True, width=WIDTH, height=10, _environ={}))
    for part in parts:
        stream.write(part)
    written = file.getvalue()
    stream.close()
    screen = pyte.HistoryScreen(WIDTH, 10, history=1000)
    pyte.Stream(screen).feed((file.getvalue() if closed else written).replace("\n", "\r\n"))
    lines = ["".join(line[column].data for column in range(WIDTH)) for line in screen.history.top] + screen.display
    return "\n".join(line.rstrip() for line in lines).strip("\n").splitlines()


def test_lines_break_between_words_and_markup_goes():
    expected = ["Some bold and code words that", "run on past the edge of a narrow", "window."]
    assert screen_after(BLOCKS[1]) == screen_after(BLOCKS[1], closed=False) == expected


def test_the_models_text_is_neither_lost_nor_obeyed():
    text = "List<int> <b>\n\x1b[2J &#13;x\n\n[1]: a.b"
    assert screen_after([text]) == ["List<int> <b>", r"\x1b[2J x", "", "[1]: a.b"]


def test_a_streamed_reply_ends_up_as_if_it_had_come_whole():
    generator = random.Random(0)
    for _ in range(12):
        text = "\n\n".join(generator.sample(BLOCKS, 4))
        cuts = sorted(generator.choices(range(len(text)), k=30))
        parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert screen_after(parts) == screen_after([text]), text
