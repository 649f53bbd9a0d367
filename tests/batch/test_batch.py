"""`llama-main batch`."""

import fcntl
import json
import random
import subprocess
import sys
from itertools import count, islice

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import runner
from runner.api import ServedModel
from runner.batch.job import run_lines
from runner.batch.lines import InputLine
from runner.chat import Chat
from runner.generation import Engine
from tests.chat.support import HERMES, model_folder, system, user
from tests.server.support import wait_until
from tests.support import assert_refused


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("batch") / "tiny", HERMES)


@pytest.fixture(scope="module")
def model(folder):
    with runner.load(folder) as model:
        yield model


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def batch(cli, folder, tmp_path):
    def run(lines, *flags):
        (tmp_path / "in.jsonl").write_bytes(lines if isinstance(lines, bytes) else jsonl(lines))
        return cli("batch", folder, "in.jsonl", "-o", "out.jsonl", *flags)

    return run


def jsonl(lines):
    return b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)


def results():
    with open("out.jsonl", "rb") as file:
        return list(map(json.loads, file))


def texts():
    return [(each["custom_id"], each["response"]["body"]["choices"][0]["message"]["content"]) for each in results()]


def prompts(number):
    return [{"id": index, "prompt": f"Line {index}", "max_tokens": 1 + index % 7} for index in range(number)]


def test_every_kind_of_line(batch, model):
    body = {"model": "any", "messages": [user("c")], "n": 2, "stream": True}
    lines = [
        {"prompt": "a"},
        {"id": 7, "system": "Own", "messages": [user("b")], "max_tokens": 2},
        {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"custom_id": "text", "method": "post", "url": "completions/", "body": {"prompt": "d"}},
        {"custom_id": "response", "method": "POST", "url": "/v1/responses", "body": {"input": "a"}},
    ]
    result = batch(lines, "--system", "S", "--max-tokens", 5)
    assert (result.returncode, result.stdout) == (0, "") and "All 5 lines are done" in result.stderr
    assert [each["custom_id"] for each in results()] == ["request-1", 7, "chat", "text", "response"]
    assert {(each["error"], each["response"]["status_code"]) for each in results()} == {(None, 200)}
    *chats, text, response = (each["response"]["body"] for each in results())
    a, c = (model.chat([system("S"), user(each)], max_tokens=5).text for each in "ac")
    replies = [[choice.message.content for choice in ChatCompletion.model_validate(each).choices] for each in chats]
    assert replies == [[a], [model.chat([system("Own"), user("b")], max_tokens=2).text], [c, c]]
    assert Completion.model_validate(text).choices[0].text == model.generate("d", max_tokens=5).text
    assert Response.model_validate(response).output_text == a


def test_raw_prompts_from_a_pipe_to_a_pipe(cli, folder, model):
    result = cli("batch", folder, "-", "--raw", stdin=jsonl([{"prompt": "Once"}]))
    assert json.loads(result.stdout)["response"]["body"]["choices"][0]["text"] == model.generate("Once").text


def test_a_schema_for_all_lines_and_a_reply_that_is_cut_short_of_it(batch, tmp_path):
    (tmp_path / "s.json").write_text('{"name": "s", "schema": {"const": "north"}}')
    lines = [{"prompt": "a"}, {"prompt": "b", "regex": "own"}, {"prompt": "c", "max_tokens": 1}]
    assert_refused(batch(lines, "--json-schema", "s.json"), "1 of 3 lines failed", "Line 3")
    assert [text for _, text in texts()[:2]] == ['"north"', "own"] and results()[2]["error"]["code"] == "incomplete"


def test_a_bad_line_gets_an_error_and_the_rest_go_on(batch, monkeypatch):
    monkeypatch.setattr("runner.batch.lines.MAX_LINE_BYTES", 2000)
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    bad = [
        (b'{"prompt": ', "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (rb'{"id": "\ud800", "prompt": "a"}', "not valid Unicode"),
        ({"id": "own", "text": "a"}, '"prompt", "messages"'),
        ({"prompt": "a", "temperature": "hot"}, "temperature"),
        ({"prompt": "\x01" * 200}, "holds 128"),
        ({"prompt": "x" * 3000}, "larger than"),
        ({"url": "/v1/embeddings", "body": {}}, '"url"'),
        ({"prompt": "a", "json_schema": twins, "n": 2, "max_tokens": 20}, "uniqueItems"),
    ]
    lines = [each for line, _ in bad for each in ({"prompt": "good"}, line)]
    for _ in range(2):  # the second run only reads the results, and must not call the job a success
        assert_refused(batch(lines, "--max-tokens", 2), "10 of 20 lines failed", "Line 2: ")
    assert [each["error"] for each in results()[::2]] == [None] * 10 and results()[9]["custom_id"] == "own"
    for each, (_, cause) in zip(results()[1::2], bad, strict=True):
        assert each["response"] is None and cause in each["error"]["message"]


def test_a_file_as_an_editor_saves_it(batch, tmp_path):
    lines = [{"prompt": text, "max_tokens": 3} for text in ("é", "b\u2028c")]
    batch(lines)
    expected = texts()
    (tmp_path / "out.jsonl").unlink()
    saved = "\r\n  \r\n ".join(json.dumps(line, ensure_ascii=False) for line in lines).encode("utf-8-sig")
    assert batch(saved).returncode == 0 and texts() == expected


def test_a_job_that_is_cut_off_at_any_byte_is_finished_by_the_same_command(batch, tmp_path):
    batch(prompts(12))
    path, expected = tmp_path / "out.jsonl", texts()
    whole = path.read_bytes()
    for cut in (0, 5, whole.index(b"\n"), whole.index(b"\n") + 1, *random.Random(0).sample(range(len(whole)), 4)):
        path.write_bytes(whole[:cut])
        assert batch(prompts(12), "--threads", 1).returncode == 0
        assert texts() == expected and path.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])
    assert "already done" in batch(prompts(12)).stderr


def test_a_job_that_is_killed(batch, folder, tmp_path):
    """Its input is a pipe that stays open, so it cannot end before the kill."""
    lines, path = prompts(60), tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "runner", "batch", folder, "-", "-o", path, "--threads", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(jsonl(lines[:40]))
        process.stdin.flush()
        wait_until(lambda: path.exists() and path.read_bytes().count(b"\n") >= 5)
        process.kill()
    before = path.read_bytes().splitlines()[:5]
    assert "Going on after" in batch(lines).stderr
    assert [each["custom_id"] for each in results()] == list(range(60)) and path.read_bytes().splitlines()[:5] == before


def test_only_a_few_lines_are_held_at_once(folder):
    engine, read = Engine.open(folder / "model.pte"), count(1)
    served = ServedModel(engine=engine, chat=Chat(engine, folder), name="tiny", defaults={"max_tokens": 4})
    for data in (b'{"prompt": "a"}', b"bad"):
        start = next(read)
        endless = (InputLine(number, number, data) for number in read)
        assert len(list(islice(run_lines(endless, served, False, ""), 50))) == 50
        assert next(read) - start <= 52 + 4 * engine.parallel
    engine.close()


def test_a_template_counts_by_its_text_and_not_its_name(batch, tmp_path):
    for name in ("a.jinja", "b.jinja"):
        (tmp_path / name).write_text("{{ messages[0].content }}")
    assert batch(prompts(1), "--chat-template", "a.jinja").returncode == 0
    assert "Going on after" in batch(prompts(2), "--chat-template", "b.jinja").stderr
    (tmp_path / "a.jinja").write_text("Q: {{ messages[0].content }}")
    assert_refused(batch(prompts(2), "--chat-template", "a.jinja"), "another input, model or flags")


def test_other_files_are_never_changed(batch, cli, folder, tmp_path):
    path = tmp_path / "out.jsonl"
    batch(prompts(3))
    done = path.read_bytes()
    assert_refused(batch(prompts(3), "--system", "Other"), "another input, model or flags")
    assert_refused(batch([*prompts(1), {"prompt": "other"}]), "from line 2 on")
    assert_refused(batch(prompts(2)), "past the input's end")
    assert_refused(cli("batch", folder, "out.jsonl", "-o", "out.jsonl"), "is the input too")
    with path.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_refused(batch(prompts(4)), "Another job")
    assert path.read_bytes() == done
    path.write_text("notes")
    assert_refused(batch(prompts(3)), "does not hold a job's results")
    assert path.read_text() == "notes"


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        (b"\n", (), "is empty"),
        ('{"prompt": "a"}'.encode("utf-16"), (), "not UTF-8"),
        (json.dumps([{"prompt": "a"}], indent=1).encode(), (), "one JSON value"),
        (b'{"prompt": "a"}', ("--regex", "("), "regex cannot be used"),
        (b'{"prompt": "a"}', ("--top-p", "2"), "top_p"),
    ],
    ids=range(5),
)
def test_a_fault_of_the_whole_job_is_said_once(batch, tmp_path, data, flags, cause):
    assert_refused(batch(data, *flags), cause)
    assert not (tmp_path / "out.jsonl").exists() or results() == []
