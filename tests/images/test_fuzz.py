"""A checkpoint whose settings for pictures are damaged gives a model that reads them, or a refusal in one line."""

import json
import shutil

import pytest

import runner
from tests.exporter import tiny
from tests.fuzz.support import accepts, changed
from tests.images.support import noise, user


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
def test_the_settings_of_the_processor_and_the_tower(checkpoint, tmp_path, rng):
    def export_and_ask(name):
        with runner.load(tiny.export(folder, name, context=256), threads=1) as model:
            assert len(model.chat([user(noise(0))], max_tokens=1, ignore_eos=True).token_ids) == 1

    folder, outcomes = shutil.copytree(checkpoint, tmp_path / "checkpoint"), set()
    for number in range(20):
        path = folder / rng.choice(["processor_config.json", "config.json"])
        clean = path.read_bytes()
        settings = json.loads(clean)
        others = {key: settings.pop(key) for key in ["text_config"] if key in settings}  # it is fuzzed elsewhere
        path.write_text(json.dumps(changed(settings, rng) | others))
        outcomes.add(accepts(folder, export_and_ask, f"out{number}"))
        path.write_bytes(clean)
    assert outcomes == {True, False}
