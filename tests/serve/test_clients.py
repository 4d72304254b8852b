"""What keeps one client from another, and web pages from the server. No request gets as far as compiling."""

import asyncio
import json
import logging
import threading

import aiohttp
import pytest

from specjax import ConfigError
from specjax.serve.access.admission import FairThreadPool
from specjax.serve.errors import ApiError
from specjax.serve.settings import ServerSettings
from tests.serve.inside import serving, until

PAGE = "https://app.example"
BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64)"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def forwarded(*addresses):
    return {"X-Forwarded-For": ", ".join(addresses)}


@pytest.fixture
def queued(llm):
    """What reaches the engine for each of some requests, given as their headers and their fields."""

    async def run(sent, settings):
        found = []
        async with serving(llm, **settings) as (_, client, _):
            for headers, fields in sent:
                body = {"prompt": "hi", "stream": True} | fields
                async with client.post("/v1/completions", json=body, headers=headers) as response:
                    assert response.status == 200
                    found.append(llm._worker.post(lambda: llm._scheduler.requests).result())
                await until(lambda: llm.metrics().waiting == 0)
        return found

    return lambda *sent, **settings: asyncio.run(run(sent, settings))


@pytest.fixture
def answers(llm):
    """The status and the headers of each reply, to requests that are a method, a path and headers."""

    async def run(sent, settings):
        found = []
        async with serving(llm, **settings) as (_, client, _):
            for method, path, headers in sent:
                body = json.dumps({"prompt": "hi", "stream": True}) if method == "POST" else None  # as text/plain
                async with client.request(method, path, data=body, headers=headers) as response:
                    found.append((response.status, response.headers))
        return found

    return lambda *sent, **settings: asyncio.run(run(sent, settings))


def test_callers_who_differ_in_any_name_share_no_prefix_and_each_keeps_its_own(queued):
    names = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
    callers = [({}, {}), (bearer("a"), {}), (bearer("b"), {}), (bearer("a"), {"user": "a"})]
    callers += [({}, {name: value}) for name in names for value in "ab"]
    callers += [({}, {"user": "a", "cache_salt": "b"}), ({}, {"user": "ab"}), ({}, {"user": 1})]
    callers += [(forwarded(address) | token, {}) for address in ("a", "b") for token in ({}, bearer("a"))]
    salts = [request.salt for [request] in queued(*callers, *callers)]
    assert len(set(salts)) == len(callers) and salts[: len(callers)] == salts[len(callers) :]


def test_the_address_counts_only_for_a_caller_with_no_name(queued):
    def shared(headers, fields, **settings):
        [one], [other] = queued(*((headers | forwarded(address), fields) for address in "ab"), **settings)
        return one.salt == other.salt

    assert shared({}, {"user": "me"}) and shared(bearer("key"), {}, api_key="key")
    assert not shared({}, {"user": ""}) and not shared(bearer("EMPTY"), {})


def test_two_peers_have_their_own_scopes(llm, monkeypatch):
    async def run():
        async with serving(llm) as (_, client, _):
            for address in ("192.0.2.1", "192.0.2.2", "192.0.2.1"):
                monkeypatch.setattr(aiohttp.web.BaseRequest, "remote", address)
                replies.append(await client.post("/v1/completions", json={"prompt": "hi", "stream": True}))
            return llm._worker.post(lambda: llm._scheduler.requests).result()

    replies = []
    salts = [request.salt for request in asyncio.run(run())]
    assert sorted(map(salts.count, salts)) == [1, 2, 2]


def test_a_list_of_prompts_is_one_group_within_its_user_within_its_client(queued):
    many, [again], [other_user], [other_key] = queued(
        (bearer("a"), {"prompt": ["x", "y"], "n": 2}),
        (bearer("a"), {"cache_salt": "new"}),
        (bearer("a"), {"user": "u"}),
        (bearer("b"), {}),
        api_key=["a", "b"],
    )
    [group] = {request.group for request in many}
    assert len(many) == 4 and again.group != group and again.group[:-1] == group[:-1]
    assert other_user.group[:-1] != group[:-1] and other_user.group[:-2] == group[:-2]
    assert other_key.group[0] != group[0]


@pytest.mark.parametrize(("keys", "statuses"), [("a b", [401, 401, 200, 401]), (["a", "b"], [200, 200, 401, 401])])
def test_any_of_the_keys_opens_the_api(answers, keys, statuses):
    sent = [("GET", "/v1/models", headers) for headers in (bearer("a"), bearer("b"), bearer("a b"), {})]
    assert [status for status, _ in answers(*sent, api_key=keys)] == statuses


@pytest.mark.parametrize(
    "settings",
    [{"api_key": []}, {"api_key": ["secret", ""]}, {"allowed_origins": PAGE}, {"allowed_origins": ["app.example"]}],
    ids=str,
)
def test_keys_and_origins_that_cannot_be_meant_are_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings)).replace("_", "-")) as caught:
        ServerSettings(served_model_name="m", **settings)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("allowed", [[], [PAGE]])
def test_a_page_that_is_not_allowed_can_neither_send_nor_read(answers, allowed):
    origins = ["https://other.example", "null", "http://localhost:3000", f"{PAGE}.other.example", f"{PAGE}:8443"]
    sent = [("POST", "/v1/completions", {"Origin": origin}) for origin in origins]
    sent += [("OPTIONS", "/v1/completions", {"Origin": origins[0], "Access-Control-Request-Method": "POST"})]
    rebound = {"Host": "other.example:8000"} | BROWSER
    sent += [("POST", "/v1/completions", rebound | {"Origin": "http://other.example:8000"})]
    sent += [("GET", path, rebound) for path in ("/v1/models", "/metrics")]
    for status, headers in answers(*sent, allowed_origins=allowed):
        assert status == 403 and "Access-Control-Allow-Origin" not in headers


@pytest.mark.parametrize("allowed", ["*", PAGE, "HTTPS://App.example:443/"])
def test_an_allowed_page_passes_its_preflight_without_a_key_and_reads_streams_and_errors(answers, allowed):
    page = {"Origin": PAGE} | BROWSER
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    *replies, (same_host, _) = answers(
        ("OPTIONS", "/v1/completions", page | asks),
        ("POST", "/v1/completions", page | bearer("key")),
        ("POST", "/v1/completions", page),
        ("GET", "/health", {"Host": "app.example"} | BROWSER),
        api_key="key",
        allowed_origins=[allowed],
    )
    assert [status for status, _ in replies] == [204, 200, 401] and same_host == 200
    assert all(headers["Access-Control-Allow-Origin"] == PAGE for _, headers in replies)
    assert replies[0][1]["Access-Control-Allow-Headers"] == "authorization,content-type"


def test_proxies_and_a_browser_at_the_servers_own_address_need_no_setting(answers):
    proxy = {"Host": "api.example"}
    sent = [("GET", "/v1/models", proxy), ("POST", "/v1/completions", proxy | BROWSER)]
    sent += [("GET", "/metrics", {"Host": host} | BROWSER) for host in ("localhost:8000", "127.0.0.1", "[::1]:8000")]
    assert [status for status, _ in answers(*sent)] == [200] * 5


def test_a_client_that_fills_the_queue_is_the_one_to_be_turned_away(llm):
    async def run():
        async with serving(llm, max_queue=4) as (_, client, _):

            async def post(token):
                return (await client.post("/v1/completions", json={"prompt": "hi"}, headers=bearer(token))).status

            tasks = []
            for count in range(1, 5):
                tasks.append(asyncio.create_task(post("greedy")))
                await until(lambda: llm.metrics().waiting == count)  # noqa: B023
            assert await post("greedy") == 429
            for newest in (3, 2):
                tasks.append(asyncio.create_task(post("other")))
                assert await tasks[newest] == 429
            assert await post("other") == await post("greedy") == 429
            assert [task.done() for task in tasks] == [False, False, True, True, False, False]
            for task in tasks:
                task.cancel()

    asyncio.run(run())


def test_a_flood_of_slow_work_neither_shuts_another_client_out_nor_goes_before_it():
    async def run():
        threads = FairThreadPool("grammars", 8)
        gates = [threading.Event() for _ in range(8)]
        flood = [asyncio.create_task(threads.run(("greedy",), gate.wait)) for gate in gates]
        other = asyncio.create_task(threads.run(("other",), lambda: "served"))
        try:
            async with asyncio.timeout(600):
                with pytest.raises(ApiError, match="limit of 8 grammars"):
                    await flood.pop()
                gates[0].set()
                assert await other == "served"
        finally:
            for gate in gates:
                gate.set()
        assert await asyncio.gather(*flood) == [True] * 7

    asyncio.run(run())


def test_a_clients_escape_codes_do_not_reach_the_log(llm, monkeypatch, caplog):
    def fail(_, name):
        raise ValueError(name)

    async def run():
        async with serving(llm) as (_, client, _):
            assert (await client.get("/v1/models/%1B%5B2J%C2%9B")).status == 500
            for head in (b"GET /\x1b[2J HTTP/1.1\r\nHost: x\r\n", b"GET / HTTP/1.1\r\nHost: x\r\n\x1b[2J: \x1b\r\n"):
                reader, writer = await asyncio.open_connection(client.host, client.port)
                writer.write(head + b"\r\n")
                assert b" 40" in await reader.readline()
                writer.close()

    monkeypatch.setattr("specjax.serve.served.Served.check_name", fail)
    asyncio.run(run())
    logged = "".join(map(logging.Formatter().format, caplog.records))
    assert "ValueError: \\x1b[2J" in logged and not {"\x1b", "\x9b"} & set(logged)
