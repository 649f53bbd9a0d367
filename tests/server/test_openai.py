"""The official client against a real server process."""

import json
import signal

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import runner
from tests.chat.support import ADD, HERMES, WEATHER, model_folder, user
from tests.server.support import COMPLETIONS, receive, send, server_process
from tests.support import assert_refused, llama_main

REFUSING = "{% if messages[0].role == 'assistant' %}{{ raise_exception('The user goes first') }}{% endif %}"
HI = {"model": "any", "messages": [user("Hi")], "max_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("server") / "tiny", REFUSING + HERMES)
    (folder / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with runner.load(folder) as model:
        yield model


@pytest.fixture(scope="module")
def client(folder):
    with server_process(folder, "--api-key", "sesame") as (_, port):
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="sesame", max_retries=0)


def both_ways(client, **request):
    """The whole reply, after checking that the stream adds up to the same."""
    whole = client.chat.completions.create(**HI | request)
    ChatCompletion.model_validate(whole.to_dict())
    chunks = list(client.chat.completions.create(**HI | request, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    choices = [chunk.choices[0] for chunk in chunks[:-1]]
    assert choices[0].delta.role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert "".join(choice.delta.content or "" for choice in choices) == (whole.choices[0].message.content or "")
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == [whole.choices[0].finish_reason]
    assert chunks[-1].choices == [] and chunks[-1].usage.total_tokens == whole.usage.total_tokens
    if whole.choices[0].logprobs:
        streamed = [entry.bytes for choice in choices if choice.logprobs for entry in choice.logprobs.content]
        assert streamed == [entry.bytes for entry in whole.choices[0].logprobs.content]
    return whole


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5, "top_p": 0.9, "seed": 7, "presence_penalty": 1.0, "frequency_penalty": 0.5},
        {"logit_bias": {100: 100}},
    ],
)
def test_replies_equal_the_python_apis(client, model, options):
    expected, reply = model.chat([user("Hi")], max_tokens=12, **options), both_ways(client, **options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == tuple(
        map(len, (expected.prompt_ids, expected.token_ids))
    )


def test_seeds(client):
    texts = [both_ways(client, temperature=2, seed=seed).choices[0].message.content for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_a_stop_string_across_tokens(client):
    reply = both_ways(client, max_tokens=40, stop=["th ea"], extra_body={"regex": "north south east"})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("north sou", "stop")


def test_log_probabilities(client, model):
    entries = both_ways(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    expected = model.chat([user("Hi")], max_tokens=12)
    scores = model.score(expected.prompt_ids + expected.token_ids)[-len(entries) :]
    assert [entry.logprob for entry in entries] == pytest.approx(scores, abs=1e-3)
    assert [bytes(entry.bytes) for entry in entries] == list(map(model.tokenizer.token_bytes, expected.token_ids))
    assert {len(entry.top_logprobs) for entry in entries} == {3}


def test_schemas(client):
    class Verdict(pydantic.BaseModel):
        ok: bool

    reply = client.chat.completions.parse(**HI | {"max_tokens": 40}, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    assert both_ways(client, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_tools_over_two_steps(client):
    request = HI | {"max_tokens": 90, "tools": [WEATHER, ADD]}
    choice = {"type": "function", "function": {"name": "add"}}
    first = both_ways(client, **request, tool_choice=choice).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments)["n"] in range(10)
    with client.chat.completions.stream(**request, tool_choice=choice) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("add", call.function.arguments)
    messages = [user("Hi"), first.message, {"role": "tool", "tool_call_id": call.id, "content": "7"}]
    assert both_ways(client, **request | {"messages": messages}).usage.prompt_tokens > 60


def test_text_parts_and_template_arguments_reach_the_prompt(client, model):
    parts = [{"type": "text", "text": "Name a "}, {"type": "text", "text": "fruit."}]
    arguments = {"chat_template_kwargs": {"enable_thinking": False}}
    expected = model.chat([user("Name a fruit.")], max_tokens=12, **arguments)
    assert model.tokenizer.decode(expected.prompt_ids) == "u\nName a fruit.a\n-"
    for request in ({"extra_body": arguments}, {"reasoning_effort": "none"}):
        reply = both_ways(client, messages=[user(parts)], **request)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
            expected.text,
            len(expected.prompt_ids),
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(client, model):
    expected = model.generate("Once", max_tokens=16)
    for prompt in ("Once", ["Once"], expected.prompt_ids):
        reply = client.completions.create(model="any", prompt=prompt, logprobs=2)
        assert Completion.model_validate(reply.to_dict()).choices[0].text == expected.text
        assert len(reply.choices[0].logprobs.tokens) == reply.usage.completion_tokens == len(expected.token_ids)
    chunks = client.completions.create(model="any", prompt="Once", echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + expected.text


def test_models_and_the_key(client):
    assert [entry.id for entry in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(**HI)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"messages": [user("\x01" * 293)]}, "300 tokens .* 128"),
        ({"messages": [user("\x01" * 293), {"role": "assistant", "content": ""}, user("")]}, "308 tokens"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "The user goes first"),
        ({"n": 2}, "n is supported only as 1"),
        ({"temperature": -1}, "temperature"),
        ({"max_completion_tokens": 0}, "max_tokens"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"functions": [ADD["function"]]}, "functions is not supported"),
        ({"extra_body": {"mirostat": 2}}, "mirostat is not supported"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}}, "colour"),
    ],
)
def test_a_bad_request_gets_a_400_and_the_next_works(client, request_, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        client.chat.completions.create(**HI | request_, stream=stream)
    assert refusal.value.type == "invalid_request_error"
    assert (refusal.value.code == "context_length_exceeded") == words.startswith("30")
    assert client.chat.completions.create(**HI, n=1, user="me", stop=None).usage.completion_tokens


def test_a_port_in_use_is_named(client, folder):
    assert_refused(llama_main("serve", folder, "--port", client.base_url.port), client.base_url.port, "--port")


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_the_work_and_then_the_server(folder, stop, status):
    request = {"prompt": "Hi", "max_tokens": 120, "ignore_eos": True}
    with server_process(folder) as (process, port):
        connections = [send(port, COMPLETIONS, request) for _ in range(30)]
        assert receive(send(port, "/health"))[0] == 200
        process.send_signal(stop)
        assert {receive(connection)[0] for connection in connections} <= {200, 503}
        assert (process.wait(60), process.stderr.read()) == (status, "")
