"""What needs a hand inside the server. Its engine is real, and is held up before it compiles anything."""

import asyncio
import json
import os
import socket
import sys
import threading
from pathlib import Path

import pytest

from specjax.cli import main
from specjax.engine.scheduler.scheduler import Scheduler
from specjax.model.loading.layout import Layout
from tests.serve.inside import serving, until
from tests.serve.rig import write_checkpoint


@pytest.mark.parametrize(
    ("event", "status", "cause"), [("failure", 500, "the card is gone"), ("stop", 503, "shutting")]
)
def test_every_waiting_request_hears_of_the_end(llm, monkeypatch, event, status, cause):
    def fail(_):
        raise RuntimeError("the card is gone")

    async def run():
        async with serving(llm) as (api, client, post):
            replies = asyncio.gather(post(), post(n=2), post(stream=True))
            await until(lambda: llm.metrics().waiting == 4)
            assert (await client.get("/health")).status == 200
            if event == "failure":
                monkeypatch.setattr(Scheduler, "step", fail)
            else:
                drained = asyncio.create_task(api.gateway.drain())
                api.gateway.close()
                await drained
            statuses, texts = zip(*await replies, strict=True)
            assert statuses == (status, status, 200) and all(cause in text for text in texts)
            assert json.loads(texts[2].split("\n")[0].removeprefix("data: "))["error"]["type"] == "server_error"
            assert (await client.get("/health")).status == 503
            await until(lambda: llm.metrics().waiting == 0)

    asyncio.run(run())


@pytest.mark.parametrize("slow", [{"guided_regex": "a+"}, {"user": "x" * 100_000}], ids=["grammar", "large"])
def test_slow_work_leaves_threads_and_places_for_the_rest_and_is_cancelled_with_its_client(llm, monkeypatch, slow):
    go, submit, entered, submitted = threading.Event(), llm.submit, [], []

    def held(prompt, params, on_delta, group):
        if params.seed == 1:
            entered.append(prompt)
            go.wait()
        submitted.append(submit(prompt, type(params)(), on_delta, group=group))
        return submitted[-1]

    async def run():
        async with serving(llm, max_queue=16) as (api, _, post):
            requests = [asyncio.create_task(post(seed=1, **slow)) for _ in range(2)]
            await until(lambda: len(entered) == 2)
            requests += [asyncio.create_task(post(seed=1, **slow)) for _ in range(3)]
            [refused], _ = await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
            assert refused.result()[0] == 429
            requests.append(asyncio.create_task(post()))
            await until(lambda: llm.metrics().waiting == 1)
            for request in requests:
                request.cancel()
            await until(lambda: len(api.gateway) == 0)
            go.set()
            await until(lambda: len(submitted) == 3 and llm.metrics().waiting == 0)

    monkeypatch.setattr(llm, "submit", held)
    try:
        asyncio.run(run())
    finally:
        go.set()
    assert [job.results()[0].finish_reason for job in submitted] == ["cancelled"] * 3


def test_a_body_that_never_comes_is_a_408(llm):
    async def run():
        async with serving(llm, client_timeout=0.01) as (_, client, _):
            reader, writer = await asyncio.open_connection(client.host, client.port)
            writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
            assert b" 408 " in await reader.readline()
            writer.close()

    asyncio.run(run())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--api-key", ""], "--api-key must be"),
        (["--host", ""], "--host must be"),
        (["--max-queue", "0"], "--max-queue must be above 0"),
        (["--tool-call-parser", "other"], "hermes, llama3_json"),
        (["--gpu-memory-utilization", "90"], "at most 1"),
        (["--max-loras", "1", "--lora", "a", "--lora", "b"], "--lora names 2 adapters"),
        (["--pin-system-prompt", "x", "--no-enable-prefix-caching"], "needs the prefix cache"),
        (["--api-key", "a", "--api-key", ""], "--api-key must be"),
        (["--allowed-origins", "https://app.example/chat"], "with no path"),
        (["--allowed-origins", "[*]"], "not a valid JSON list"),
        (["--served-model-name", "a", "--lora", "a=b"], "both called 'a'"),
        ([], "Cannot listen on 127.0.0.1"),
    ],
)
def test_bad_options_and_a_taken_port_are_refused_before_the_model_loads(monkeypatch, options, cause):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match=cause):
        main(["serve", "/no/such/model", "--port", str(taken.getsockname()[1]), *options])


@pytest.mark.parametrize(
    ("file", "text", "options", "cause"),
    [
        ("generation_config.json", '{"num_beams": 4}', [], "num_beams"),
        ("generation_config.json", '{"temperature": -1}', [], "temperature"),
        ("generation_config.json", '{"num_beams": 4}', ["--no-generation-config"], "weights were read"),
        ("generation_config.json", '{"presence_penalty": 1, "novel": 1}', [], "weights were read"),
        ("tokenizer*", None, [], "needs a tokenizer"),
        ("system.txt", "word " * 200, ["--pin-system-prompt", "system.txt"], "the context holds 192"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_read(
    monkeypatch, tmp_path, file, text, options, cause
):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    monkeypatch.setattr(Layout, "load", lambda *_, **__: sys.exit("The weights were read"))
    folder = Path(write_checkpoint(tmp_path / "model"))
    monkeypatch.chdir(folder)
    for path in folder.glob(file):
        path.unlink()
    if text is not None:
        Path(file).write_text(text)
    with pytest.raises(SystemExit, match=cause):
        main(["serve", str(folder), "--port", "0", *options])


@pytest.mark.parametrize(
    ("variables", "options", "keys"),
    [
        ({}, [], ()),
        ({"SPECJAX_API_KEY": "one, key"}, [], ("one, key",)),
        ({"SPECJAX_API_KEY": "a", "SPECJAX_API_KEYS": "b, c"}, [], ("a", "b", "c")),
        ({"SPECJAX_API_KEY": "a"}, ["--api-key", "b", "--api-key", "c"], ("b", "c")),
        ({"SPECJAX_API_KEY": ""}, [], None),
    ],
)
def test_keys_and_origins_come_from_the_options_or_the_environment(monkeypatch, variables, options, keys):
    monkeypatch.setattr(os, "environ", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"} | variables)
    monkeypatch.setattr("specjax.serve.server.listen", sys.exit)
    origins = ["--allowed-origins", '["http://a", "http://b"]', "--allowed-origins", "http://c"]
    with pytest.raises(SystemExit) as caught:
        main(["serve", "/no/such/model", *origins, *options])
    if keys is None:
        assert "is empty" in caught.value.code
    else:
        assert (caught.value.code.api_keys, caught.value.code.origins) == (keys, {"http://a", "http://b", "http://c"})


def test_the_defaults_of_the_llm_do_not_reach_a_completion(llm):
    async def run():
        async with serving(llm) as (_, client, _):
            await client.post("/v1/completions", json={"prompt": "hi", "stream": True})
            return llm._worker.post(lambda: llm._scheduler.requests).result()

    llm._defaults = {"temperature": 0.5}
    [request] = asyncio.run(run())
    assert request.params.temperature == 1
