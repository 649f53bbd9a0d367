"""The log and /metrics of a real server process."""

import re
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from tests.chat.support import HERMES, model_folder, user
from tests.server.support import CHAT, call, send, server_process

KEY = {"Authorization": "Bearer sesame"}


def test_each_request_is_logged_and_counted_but_never_its_text(tmp_path):
    request = {"messages": [user("secret")], "regex": "private", "odd\x1b[2J": "hidden"}
    with server_process(model_folder(tmp_path, HERMES), "--api-key", "sesame") as (process, port):
        usage = call(port, CHAT, request, KEY)[1]["usage"]
        assert call(port, CHAT, request | {"stream": True}, KEY)[0] == 200
        assert [call(port, path, None, KEY)[0] for path in ("/a%0Ab%1B?q=hidden", CHAT)] == [404, 405]
        assert call(port, "/metrics")[0] == 401
        with closing(send(port, "/metrics", None, KEY)) as connection:
            metrics = connection.getresponse().read().decode()
        process.terminate()
        log = process.stderr.read()
    assert not re.search("secret|private|hidden|sesame|\x1b", log + metrics)
    ignored, *lines = log.splitlines()
    assert r"'odd\x1b[2J' is unknown" in ignored
    assert [line.split()[1:4] for line in lines] == [
        *[["POST", CHAT, "200"]] * 2,
        ["GET", r"/a\nb\x1b", "404"],
        ["GET", CHAT, "405"],
        ["GET", "/metrics", "401"],
        ["GET", "/metrics", "200"],
    ]
    assert re.search(
        rf": {usage['prompt_tokens']} prompt .* {usage['completion_tokens']} generated at [\d.]+/s", lines[1]
    )
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    values = {(sample.name.removeprefix("llama_main_"), *sample.labels.values()): sample.value for sample in samples}
    assert (values["requests_total", CHAT, "200"], values["requests_total", "other", "404"]) == (2, 1)
    assert values["prompt_tokens_total",] == 2 * usage["prompt_tokens"]
    assert values["generated_tokens_total",] == 2 * usage["completion_tokens"]
    assert (values["request_seconds_count", CHAT], values["requests_waiting",]) == (3, 0)


def test_a_log_that_nobody_reads_does_not_stop_the_server(tmp_path):
    with server_process(model_folder(tmp_path, HERMES)) as (process, port):
        assert {call(port, "/" + "x" * 100)[0] for _ in range(700)} == {404}  # more than a pipe holds
        process.terminate()
        assert process.wait(60) == 0
