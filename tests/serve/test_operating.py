"""What an operator sees and sets: the log, ids, flags, tokenizing, and the processes that read large bodies."""

import itertools
import logging
import os
import re
import sys
import types

import psutil
import pytest

from specjax import LLM
from specjax.cli import main
from specjax.serve.reader import Readers
from specjax.serve.served import Served
from specjax.serve.settings import ServerSettings
from specjax.serve.tokens import tokenize
from tests.serve.rig import write_checkpoint
from tests.serve.scripted import Script
from tests.tiny_tokenizers import BOS, byte_level

ASKED = [{"role": "user", "content": "secret"}]
LARGE = {"metadata": {"padding": "x" * 20_000}}


async def post(clients, path, **body):
    response = await clients.http.post(path, json=body)
    return response.status, await response.json()


def test_each_request_has_an_id_and_one_line_without_its_text(caplog):
    async def run(clients):
        reply = await clients.openai.chat.completions.create(model="m", messages=ASKED)
        own = await clients.http.post("/v1/completions", json={"secret": 1}, headers={"X-Request-Id": "mine-1"})
        odd = await clients.http.get("/secret", headers={"X-Request-Id": "a secret=1"})
        await clients.http.get("/health")
        return reply, [reply._request_id, own.headers["X-Request-Id"], odd.headers["X-Request-Id"]]

    with caplog.at_level(logging.INFO, "specjax.requests"):
        reply, ids = Script("secret too").run(run)
        Script("").run(run, log_requests=False)
    lines = [record.getMessage() for record in caplog.records if record.name == "specjax.requests"]
    good, bad, lost = (dict(field.split("=") for field in line.split()[1:]) for line in lines)
    assert [good["id"], bad["id"], lost["id"]] == ids and ids[1] == "mine-1"
    assert [each["status"] for each in (good, bad, lost)] == ["200", "400", "404"]
    assert (good["reply"], good["finish"], good["route"]) == (reply.id, "stop", "/v1/chat/completions")
    assert [int(good[name]) for name in ("prompt_tokens", "completion_tokens")] == [
        reply.usage.prompt_tokens,
        reply.usage.completion_tokens,
    ]
    assert {"first_token_ms", "total_ms", "tokens_per_round"} <= good.keys() and "secret" not in "".join(lines)


def test_tokenize_gives_the_prompt_that_a_request_would_have_and_detokenize_undoes_it():
    script = Script("")
    text = "日本 ab" * 400

    async def run(clients):
        await post(clients, "/v1/chat/completions", messages=ASKED)
        assert (await post(clients, "/tokenize", messages=ASKED))[1]["tokens"] == script.requests[0].prompt
        _, found = await post(clients, "/tokenize", prompt=text, return_token_strs=True)
        assert found["tokens"] == byte_level().encode(text) and found["token_strs"][0] == "<s>"
        assert found["count"] == len(found["tokens"]) > found["max_model_len"] == 1024
        assert await post(clients, "/detokenize", tokens=found["tokens"]) == (200, {"prompt": f"<s>{text}"})
        for tokens in ([-1], [320], [10**30], ["a"], [True], None):
            assert (await post(clients, "/detokenize", tokens=tokens))[0] == 400
        assert (await post(clients, "/tokenize", prompt="a", model="other"))[0] == 404
        assert (await clients.http.post("/tokenize", json={}, headers={"Authorization": "Bearer x"})).status == 401

    script.run(run)


def test_a_prompt_can_be_truncated_and_special_tokens_kept():
    script = Script(*["a<s>b"] * 4, context=64)
    digits = "0123456789" * 20

    async def run(clients):
        _, short = await post(clients, "/v1/completions", prompt=digits, truncate_prompt_tokens=3, echo=True)
        await post(clients, "/v1/completions", prompt=digits, truncate_prompt_tokens=-1, max_tokens=10)
        messages = [{"role": "user", "content": digits}]
        await post(clients, "/v1/chat/completions", messages=messages, truncate_prompt_tokens=20)
        _, kept = await post(clients, "/v1/completions", prompt="a", skip_special_tokens=False)
        assert (await post(clients, "/v1/completions", prompt="a", truncate_prompt_tokens=0))[0] == 400
        return [reply["choices"][0]["text"] for reply in (short, kept)]

    assert script.run(run) == ["789ab", "a<s>b"]
    assert [len(request.prompt) for request in script.requests[:3]] == [3, 54, 20]
    assert script.prompts[2].endswith("789</s>assistant:") and BOS not in script.requests[0].prompt


def test_a_large_body_is_read_in_another_process_and_gets_the_same_answers():
    script = Script(*["<think>a</think>b"] * 3)

    def readers():
        return [each for each in psutil.Process().children() if "serve.reader" in " ".join(each.cmdline())]

    async def ask(clients, **more):
        _, reply = await post(clients, "/v1/chat/completions", messages=ASKED, **more)
        bad = await post(clients, "/v1/chat/completions", messages=[{"role": "robot"}], **more)
        long = await post(clients, "/v1/completions", prompt="1" * 2000, **more)
        return reply["choices"], reply["usage"], bad, long

    async def run(clients):
        before = readers()
        small = await ask(clients)
        assert readers() == before
        assert await ask(clients, **LARGE) == small
        [child] = [each for each in readers() if each not in before]
        assert child.nice() == min(os.nice(0) + 15, 19)
        child.kill()
        while child.status() != psutil.STATUS_ZOMBIE or child.num_threads() > 1:
            pass
        assert await ask(clients, **LARGE) == small

    script.run(run)


def test_a_tokenizer_that_cannot_be_copied_is_used_in_place_with_a_warning(caplog):
    llm = Script().llm
    llm.tokenizer._hf.hook = lambda: None
    readers = Readers(Served.of(llm, ServerSettings(served_model_name="m")))
    assert readers.read(tokenize, b'{"prompt": "a"}')["count"] == 2
    assert "will be read on threads" in caplog.text


def test_a_child_rests_between_bodies_only_while_the_cores_are_taken(monkeypatch):
    rests, taken = [], iter([True, True, False])
    clock = types.SimpleNamespace(monotonic=itertools.count(step=0.25).__next__, sleep=rests.append)
    monkeypatch.setattr("specjax.serve.reader.time", clock)
    readers = Readers(Served.of(Script().llm, ServerSettings(served_model_name="m")), taken.__next__)
    assert [readers.read(tokenize, b'{"prompt": "a"}')["count"] for _ in range(3)] == [2, 2, 2]
    assert rests == [0, 0.75]  # four times the tick that a read takes, less the one that has passed since


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The `LLM` and the settings that a command line comes to."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    monkeypatch.setattr(LLM, "warm_up_in_background", lambda _: [])
    monkeypatch.setattr("specjax.cli.common.keep_compiled_programs", lambda: None)
    monkeypatch.setattr("specjax.serve.server.serve", lambda *given: sys.exit(given))
    model = write_checkpoint(tmp_path / "model")

    def start(*options):
        with pytest.raises(SystemExit) as caught:
            main(["serve", model, "--port", "0", "--drafter", "none", *options])
        return caught.value.code

    return start


def test_a_template_comes_from_a_file_or_the_flag_itself(started, tmp_path):
    template = "{{ messages[0].content }}{{ mood }}[TOOL_CALLS]"
    (tmp_path / "own.jinja").write_text(template)
    for given in (template, str(tmp_path / "own.jinja")):
        llm, settings = started("--chat-template", given, "--default-chat-template-kwargs", '{"mood": "!"}')
        served = Served.of(llm, settings)
        assert byte_level().decode(tokenize({"messages": ASKED}, served)["tokens"]) == "secret![TOOL_CALLS]"
        assert served.tool_parser == "mistral"
    assert "not valid Jinja" in started("--chat-template", "{% if %}")
    assert "missing.jinja" in started("--chat-template", str(tmp_path / "missing.jinja"))
    assert "a JSON object" in started("--default-chat-template-kwargs", "[]")


def test_vllms_flags_are_taken_or_answered_with_ours(started, capsys):
    line = "-tp 1 --max_model_len=128 --enable-auto-tool-choice --tool-call-parser qwen3_xml --reasoning-parser qwen3"
    line += " --generation-config vllm --disable-log-requests --api-key a b --pipeline-parallel-size=1"
    llm, settings = started(*line.split())
    served = Served.of(llm, settings)
    assert (llm.max_model_len, served.tool_parser, served.reasoning_parser) == (128, "qwen3_coder", "think")
    assert (settings.generation_config, settings.log_requests, settings.api_keys) == (False, False, ("a", "b"))
    assert "--enable-auto-tool-choice is not needed" in capsys.readouterr().err
    for line, answer in [("--speculative-config.method ngram", "use --drafter"), ("-dp 2", "can only be 1")]:
        assert re.search(answer, started(*line.split()))
    assert started("--no-such-flag") == 2
