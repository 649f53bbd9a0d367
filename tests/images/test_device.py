"""An export with pictures in ExecuTorch's own MultimodalRunner, and what an app is told to do."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.device import checks
from runner.device.app import App
from runner.exporter.memory import Footprint
from runner.inspection.model import InspectedModel
from runner.program import read_program
from runner.validation.picture_sample import PictureSample
from tests.exporter import tiny
from tests.images import support
from tests.support import ROOT
from tests.validation.support import command


def test_check_runs_the_multimodal_runner(capfd, exact):
    report = json.loads(command(capfd, "check", exact, "--json", "--threads", 1).stdout)
    found = {check["name"]: check for check in report["checks"]}
    assert [check for check in report["checks"] if check["status"] == "fail"] == []
    assert found["device picture"]["detail"] == "in MultimodalRunner, with 3 tiles: the same 16 tokens"


def test_that_check_fails_on_other_pixels_and_takes_a_text_longer_than_a_chunk(checkpoint, monkeypatch):
    monkeypatch.setattr("runner.validation.picture_sample._QUESTION", "a, " * 140)
    subject = InspectedModel.find(str(tiny.export(checkpoint, "long", context=512)), threads=1)
    app, sample = App(subject, subject.vocabulary.file), PictureSample.answered(subject, subject.open_session())
    assert len(subject.vocabulary.tokenizer.encode(sample.texts[-1])) > 256
    assert checks._picture(app, sample).status == "pass"
    assert checks._picture(app, replace(sample, tiles=-sample.tiles)).status == "fail"


def test_the_methods_share_the_weights_and_the_estimate_counts_the_tower(exact, checkpoint, tmp_path):
    weights = (checkpoint / "model.safetensors").stat().st_size
    assert Footprint.read(read_program(exact)).weights == pytest.approx(weights, rel=0.02)
    assert sum(read_program(exact).segment_sizes()) < 1.25 * weights
    text_only = read_program(tiny.export(tiny.make(tmp_path / "llama")))
    assert {name for name, each in text_only.methods.items() if each.inputs} == {
        "forward",
        "forward_all",
        "forward_batch",
    }


@pytest.mark.parametrize("runtime", ["auto", "stock"])
def test_its_text_is_scored_as_any_models(exact, checkpoint, runtime):
    logits = tiny.logits_of(support.load_reference(checkpoint), tiny.IDS[:20])
    with runner.load(exact, runtime=runtime, threads=1) as model:
        expected = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[np.arange(19), tiny.IDS[1:20]]
        np.testing.assert_allclose(model.score(tiny.IDS[:20]), expected, atol=1e-3)


def test_inspect_says_how_to_prepare_a_picture(capfd, exact):
    printed = " ".join(command(capfd, "inspect", exact, "--android").stdout.split())
    for fact in ("longest edge of 96", "tiles of 32 by 32", "10 tiles of 4 tokens", "mean [0.5, 0.4, 0.3]"):
        assert fact in printed


@pytest.mark.skipif(not shutil.which("kotlinc"), reason="kotlinc is not installed")
def test_the_kotlin_sends_the_processors_pieces(capfd, exact, tmp_path):
    sizes = [(70, 50), (9, 400), (96, 32), (97, 32), (96, 33), (5, 5), (900, 1), (300, 201)]
    calls = [f'ask(Bitmap({width}, {height}), "What?")' for width, height in sizes]
    calls += ['ask(Bitmap(70, 50), "What?", 32)', 'followUp("Sure?")']
    main = 'fun main() { with(PictureChat("m", "t")) { ' + "; ".join(calls) + " } }"
    source = json.loads(command(capfd, "inspect", exact, "--android", "--json").stdout)["kotlin"]
    (tmp_path / "main.kt").write_text(f"{source}\n{main}", encoding="utf-8")
    files = "main.kt", Path(__file__).with_name("stand_in_bitmap.kt"), ROOT / "tests/device/stand_in_llm_module.kt"
    for step in (
        ["kotlinc", "-J-XX:TieredStopAtLevel=1", "-nowarn", *files, "-d", "classes"],
        ["kotlin", "-cp", "classes", "MainKt"],
    ):
        done = subprocess.run(step, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    *asked, low, follow_up = (bytes.fromhex(line).decode() for line in done.stdout.split())

    def spelt(size, /, **settings):
        processor = support.make_processor(**settings)
        ids = support.reference_inputs(processor, [support.user(support.noise(0, size), "What?")])["input_ids"][0]
        return processor.tokenizer.decode(ids).replace("<image>" * support.TILE_TOKENS, "{}")

    expected = [*map(spelt, sizes), spelt((70, 50), size={"longest_edge": 32})]
    assert [re.sub(r"\{.*?\}", "{}", text) for text in (*asked, low)] == expected
    assert follow_up == "<end_of_utterance>\nuser: Sure?<end_of_utterance>\nassistant:"
    sixth = [float(value) for value in re.findall(r"\{(.*?)\}", asked[0])[5].split(",")]
    assert sixth == pytest.approx((np.array([2, 1, 200]) / 255 - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.4], abs=1e-5)
