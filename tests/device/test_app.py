"""What `inspect --android` tells an app, against transformers' templates, the stock runner and a Kotlin compiler."""

import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import transformers

from runner.chat import load_template
from runner.device.app import App
from runner.device.children import child_command
from runner.device.cpp_tokenizer import DeviceTokenizer
from runner.device.guide.kotlin import kotlin_string
from runner.device.guide.turns import read_turn_format
from runner.device.runs.llama_main_output import RunOutput
from runner.device.runs.targets import run_as_app
from runner.inspection.model import InspectedModel
from tests.exporter import tiny
from tests.support import PTE, assert_refused, unpack_tokenizer
from tests.validation.support import MODEL, command, tiny_tokenizer

AWKWARD = 'Say "$x" ${y} \\n \\u0041 */ \x1b[2J\r\n\t\u2028 e\u0301 語 🎉'
# As Qwen3's: it leaves out earlier reasoning, and closes the next at once if asked to.
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)


def android(capfd, *args):
    result = command(capfd, "inspect", *args, "--android", "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def as_messages(texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    checkpoint = tiny.make(tmp_path_factory.mktemp("model") / "checkpoint")
    return tiny.export(tiny_tokenizer(checkpoint, {"chat_template": REASONING}), context=400)


def test_arguments_for_one_message(capfd):
    settings = android(capfd, MODEL, "--system", "Be brief", "--prompt", 'Say "hi"')
    turns = '<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nSay "hi"<|im_end|>\n<|im_start|>assistant\n'
    assert (settings["prompt"], settings["num_bos"], settings["seq_len"]) == (turns, 0, 128)
    assert settings["tokenizer_path"] == str(PTE / "tokenizer.json")
    new, old = (android(capfd, PTE / "kv-chunked.pte", "--target", target) for target in ("1.3", "1.2"))
    assert (new["seq_len"], old["seq_len"]) == (128 - new["prompt_tokens"], 128)
    text = command(capfd, "inspect", MODEL, "--android", "--prompt", "Hi\x1b[2J").stdout
    assert r'"<|im_start|>user\nHi\u001b[2J<|im_end|>' in text and "module.resetContext()" in text
    assert_refused(command(capfd, "inspect", MODEL, "--android", "--prompt", "x " * 200), "128")
    assert_refused(command(capfd, "inspect", MODEL, "--no-think"), "--no-think needs --android")


def test_a_raw_prompt_gets_one_bos(capfd, tmp_path):
    bos = {"SpecialToken": {"id": "<|bos|>", "type_id": 0}}
    single, tokens = (
        [bos, {"Sequence": {"id": "A", "type_id": 0}}],
        {"id": "<|bos|>", "ids": [0], "tokens": ["<|bos|>"]},
    )
    framing = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": {"<|bos|>": tokens}}
    tiny_tokenizer(tmp_path, {"chat_template": None}, post_processor=framing)
    flags = [shutil.copy(MODEL, tmp_path), "--prompt"]
    asked, spelt, old = (android(capfd, *flags, *more) for more in (["Hi"], ["<|bos|>Hi"], ["Hi", "--target", "1.1"]))
    assert [each["num_bos"] for each in (asked, spelt, old)] == [1, 0, 0]
    assert "temperature, listOf<String>(), 1, 0)" in asked["kotlin"] and asked["oldest_release"] == "1.2"
    assert old["prompt"] == "<|bos|>Hi" and '"<|bos|>" + message' in old["kotlin"]


def test_a_saved_chat_and_no_thinking(capfd, export, tmp_path):
    saved = tmp_path / "chat.json"
    saved.write_text(json.dumps(as_messages(["Hi", "Hello"]), indent=1), encoding="utf-8-sig", newline="\r\n")
    settings = android(capfd, export, "--chat", saved, "--prompt", "More", "--no-think")
    oracle = transformers.AutoTokenizer.from_pretrained(export.parent)
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    assert settings["prompt"] == oracle.apply_chat_template(as_messages(["Hi", "Hello", "More"]), **options)
    saved.write_text("{}")
    assert_refused(command(capfd, "inspect", export, "--android", "--chat", saved), "chat.json")


def test_no_tokenizer_is_named_that_the_device_misreads(capfd, tmp_path):
    checkpoint = tiny_tokenizer(tiny.make(tmp_path / "checkpoint"), normalizer={"type": "NFC"})
    named = Path(android(capfd, checkpoint)["tokenizer_path"])
    expected = transformers.AutoTokenizer.from_pretrained(checkpoint).encode("Café naïve")
    with DeviceTokenizer(named) as device:
        assert named.is_file() and device.encode(["Café naïve"]) == [expected]
    bare = tiny.export(checkpoint)
    assert_refused(command(capfd, "inspect", bare, "--android"), "tokenizer.json", "--fix")
    assert android(capfd, bare, "--device-tokenizer", named.parent)["tokenizer_path"] == str(named)


def test_a_template_that_cannot_be_reduced_still_gives_the_arguments(capfd, tmp_path):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}\n{% endfor %}"
    settings = android(capfd, MODEL, "--tokenizer", tiny_tokenizer(tmp_path, {"chat_template": numbered}))
    assert settings["kotlin"] is None and "every turn alike" in settings["kotlin_problem"]


@pytest.mark.parametrize("family", ["smollm2", "smollm3", "llama3_2", "qwen3", "gemma3", "phi3", "mistral_nemo"])
@pytest.mark.parametrize("thinking", [True, False])
def test_later_turns_of_real_templates(shared, tmp_path, family, thinking):
    from transformers.utils.chat_template_utils import render_jinja_template

    template = load_template(unpack_tokenizer(family, tmp_path))
    history = [{"role": "system", "content": "Be brief."}, *as_messages(["Hi", "Hello"])]
    turns = read_turn_format(
        lambda messages: template.render(messages, arguments={"enable_thinking": thinking}), history
    )
    for texts in (["One"], ["One", "Two", "Three"], list("abcdefghi")):
        options = {"add_generation_prompt": True, "enable_thinking": thinking, **template.special_tokens}
        expected, _ = render_jinja_template([history + as_messages(texts)], chat_template=template.source(), **options)
        assert [turns.prompt(texts)] == expected


def test_a_second_long_prompt_needs_the_reset(export):
    subject = InspectedModel.find(str(export), threads=1)
    prompt = subject.vocabulary.raw_prompt("Once" + " a time" * 50)
    assert 200 < len(prompt.ids) < 390
    first, second = run_as_app(App.of(subject), [(prompt, 4)] * 2)
    assert isinstance(second, RunOutput) and second.text == first.text


def test_a_reply_that_reaches_the_end_of_the_context_ends_in_an_error_and_no_crash(export):
    """The snippet passes the whole context as seqLen, since an app cannot count its prompt's tokens."""
    flags = {"model_path": export, "tokenizer_path": export.with_name("tokenizer.json"), "temperature": 0}
    prompt = "Once" + " a time" * 78
    arguments = [f"--{name}={value}" for name, value in (flags | {"seq_len": 400, "prompt": prompt}).items()]
    done = subprocess.run([*child_command("stock_llama_main"), *arguments], capture_output=True)
    assert done.returncode == 1 and len(done.stdout) > len(prompt) and b"Generation failed" in done.stderr


def test_literals_hold_any_text_and_nothing_else():
    chance = random.Random(0)
    for _ in range(300):
        text = "".join(chance.choices([*AWKWARD, "\ud800", "\U000e0001", "\0"], k=chance.randint(0, 12)))
        source = kotlin_string(text)
        assert source.isprintable() and not re.search(r"(?<!\\)(\\\\)*\$", source)
        assert json.loads(source.replace("\\$", "$")).encode("utf-16", "surrogatepass") == text.encode(
            "utf-16", "surrogatepass"
        )


@pytest.mark.skipif(not shutil.which("kotlinc"), reason="kotlinc is not installed")
def test_the_snippet_compiles_and_holds_a_conversation(capfd, export, tmp_path):
    (tmp_path / "snippet.kt").write_text(android(capfd, export, "--system", AWKWARD)["kotlin"], encoding="utf-8")
    texts = [" One\n", AWKWARD, "x" * 1350]  # the last leaves room for only one earlier turn
    sends = "".join(f'check(chat.send({kotlin_string(text)}).endsWith("Yes."))\n' for text in texts)
    long = kotlin_string("é" * 70_000)
    (tmp_path / "main.kt").write_text(
        f'fun main() {{\nval chat = Conversation("m", "t")\n{sends}check({long}.length == 70000)\n}}', encoding="utf-8"
    )
    sources = [*tmp_path.glob("*.kt"), Path(__file__).with_name("stand_in_llm_module.kt")]
    for step in (["kotlinc", "-nowarn", *sources, "-d", "classes"], ["kotlin", "-cp", "classes", "MainKt"]):
        done = subprocess.run(step, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    reply, oracle = "<think>\nHm.\n</think>\n\nYes.", transformers.AutoTokenizer.from_pretrained(export.parent)
    system = {"role": "system", "content": AWKWARD}
    chats = [texts[:1], [texts[0], reply, texts[1]], [texts[1], reply, texts[2]]]
    expected = [oracle.apply_chat_template([system, *as_messages(chat)], tokenize=False) for chat in chats]
    assert [bytes.fromhex(line).decode() for line in done.stdout.split()] == expected
