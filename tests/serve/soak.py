"""Seeded traffic over every route: clients that stay, leave at any point, or send nonsense."""

import asyncio
import collections
import dataclasses
import json
import random

import aiohttp

from specjax import SamplingParams
from tests.serve.rig import KEY, VOCAB

_CLIENTS = 10
_FATES = {"whole": 3, "stream": 3, "cancel": 2, "vanish": 1, "cut": 1, "mutate": 2, "ask": 1}
_NONSENSE = [-1, 10**30, 1e308, -0.5, "", "x", "\ud800", True, [], {}, [[]], [None], [-1], [10**30], {"1": {}}, [""]]
_NONSENSE += [[{}], {"type": []}, [{"type": {}}], [{"role": "user", "content": [{"type": "text"}]}]]
_FIELDS = [
    *("model", "prompt", "messages", "stream", "stream_options", "echo", "top_logprobs", "chat_template_kwargs"),
    *("tools", "tool_choice", "response_format", "structured_outputs", "guided_choice", "truncate_prompt_tokens"),
    *("input", "instructions", "text", "reasoning", "include", "system", "thinking", "output_config", "tokens"),
    *("reasoning_effort", "metadata", "stop_sequences"),
    *(field.name for field in dataclasses.fields(SamplingParams)),
]
_SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
_HI = [{"role": "user", "content": "hi"}]
_QUESTIONS = {
    "/tokenize": {"messages": _HI},
    "/detokenize": {"tokens": [5, 80]},
    "/v1/messages/count_tokens": {"messages": _HI},
}
_PLAIN = {
    "/v1/completions": {"prompt": "hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": _HI, "max_tokens": 2},
    "/v1/responses": {"input": "hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": _HI, "max_tokens": 2},
    **_QUESTIONS,
}
# What else a conversation asks for, as a chat, a response and a message.
_EXTRAS = [
    ({}, {}, {}),
    ({"priority": -1}, {"priority": 3}, {"priority": 1}),
    ({"metadata": {"a": "x" * 20_000}}, {"metadata": {"a": "x" * 20_000}}, {"metadata": {"a": "x" * 20_000}}),
    (
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}], "tool_choice": "required"},
        {"tools": [{"type": "function", "name": "f", "parameters": _SCHEMA}], "tool_choice": "required"},
        {"tools": [{"name": "f", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}},
    ),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
        {"text": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
        {"output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
    ),
    (
        {"reasoning_effort": "low", "thinking_token_budget": 4},
        {"reasoning": {"effort": "low"}, "thinking_token_budget": 4},
        {"thinking": {"type": "enabled", "budget_tokens": 4}},
    ),
]


def _requests():
    """Paths and bodies, which share prefixes. They recur, and all with one seed must get one text, in any API."""
    rng = random.Random(0)
    stems = [[rng.randrange(3, VOCAB) for _ in range(200)] for _ in range(3)]
    controls = [{}, {}, {"top_p": 0.8}, {"temperature": 0}, {"stop": "a"}, {"repetition_penalty": 1.3}, {"n": 2}]
    controls += [{"logprobs": 2}, {"guided_regex": "[a-m]{5,30}"}]
    for seed in range(100, 112):
        messages = [{"role": "user", "content": "X" * rng.choice([1, 70, 100])}]
        chat, response, message = _EXTRAS[seed % len(_EXTRAS)]
        most = rng.randint(5, 80)
        shared = {"seed": seed}
        if "reasoning_effort" not in chat:
            shared["chat_template_kwargs"] = {"enable_thinking": seed >= 106}
        yield "/v1/chat/completions", {"messages": messages, "max_tokens": most} | shared | chat
        yield "/v1/responses", {"input": messages, "max_output_tokens": most} | shared | response
        yield "/v1/messages", {"messages": messages, "max_tokens": most} | shared | message
    for seed in range(45):
        prompt = [*rng.choice(stems)[: rng.choice([1, 60, 64, 120, 127, 185])], seed]
        body = {"prompt": prompt, "seed": seed, "max_tokens": rng.randint(1, 30)}
        yield "/v1/completions", body | controls[seed % len(controls)]
    for seed in range(45, 49):  # these outgrow the pool
        yield "/v1/completions", {"prompt": [seed] * 60, "seed": seed, "max_tokens": 75, "n": 4, "ignore_eos": True}


def _completion_texts(events, body):
    choices = [choice for event in events for choice in event["choices"]]
    samples = range(body.get("n", 1))
    assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == list(samples)
    return ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in samples]


def _chat_texts(events, body):
    choices = [choice for event in events for choice in event["choices"]]
    assert choices[-1]["finish_reason"]
    parts = [choice.get("message") or choice["delta"] for choice in choices]
    return ["".join(part.get(name) or "" for part in parts) for name in ("reasoning", "content")]


def _response_texts(events, body):
    response = events[-1].get("response", events[-1])
    assert response["status"] in ("completed", "incomplete")
    items = response["output"]
    return [
        "".join(item["content"][0]["text"] for item in items if item["type"] == kind)
        for kind in ("reasoning", "message")
    ]


def _message_texts(events, body):
    assert events[-1]["type"] in ("message", "message_stop")
    parts = events[-1].get("content") or [event.get("delta", {}) for event in events]
    return ["".join(part.get(name, "") for part in parts) for name in ("thinking", "text")]


_TEXTS = {
    "/v1/completions": _completion_texts,
    "/v1/chat/completions": _chat_texts,
    "/v1/responses": _response_texts,
    "/v1/messages": _message_texts,
}


class Soak:
    def __init__(self, server):
        self._server, self._rng, self._requests = server, random.Random(1), list(_requests())
        self._texts = {}
        self.answered = collections.Counter()  # by path
        self.compared = 0

    def run(self, count):
        fates = self._rng.choices(list(_FATES), list(_FATES.values()), k=count)
        plan = iter([(fate, random.Random(self._rng.random())) for fate in fates])

        async def client(session):
            for fate, rng in plan:
                await self._one(session, fate, rng)

        async def main():
            async with aiohttp.ClientSession(self._server.url, headers={"Authorization": f"Bearer {KEY}"}) as session:
                # In a crowd its samples may start one by one. Alone they start together, so one is preempted.
                path, body = self._requests[-1]
                await self._answer(session, path, body | {"stream": False})
                await asyncio.gather(*(client(session) for _ in range(_CLIENTS)))

        asyncio.run(main())

    async def _one(self, session, fate, rng):
        path, body = rng.choice(self._requests)
        body = body | {"stream": fate != "whole"}
        if fate in ("vanish", "cut"):
            data = json.dumps(body | {"stream": rng.random() < 0.5}).encode()
            sent = data if fate == "vanish" else data[: rng.randrange(len(data))]
            with self._server.open(path, sent, length=len(data)):
                await asyncio.sleep(rng.random() * 0.02)
        elif fate == "mutate":
            await self._mutated(session, rng)
        elif fate == "ask":
            path = rng.choice(list(_QUESTIONS))
            async with session.post(path, json=_QUESTIONS[path]) as response:
                assert response.status == 200
                self._compare(path, path, await response.json())
        elif fate == "cancel":
            longer = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 180}
            async with session.post(path, json=body | longer) as response:
                await response.content.readline()
                response.close()
        else:
            await self._answer(session, path, body)

    async def _answer(self, session, path, body):
        async with session.post(path, json=body) as response:
            text = await response.text()
        assert response.status == 200, text
        lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: {")]
        events = list(map(json.loads, lines if body["stream"] else [text]))
        self._compare(path, body["seed"], _TEXTS[path](events, body))

    async def _mutated(self, session, rng):
        path = rng.choice(list(_PLAIN))
        data = json.dumps(_PLAIN[path] | {rng.choice(_FIELDS): rng.choice(_NONSENSE)})
        async with session.post(path, data=data[:-3] if rng.random() < 0.1 else data) as response:
            text = await response.text()
            assert response.status in (200, 400, 404), (data, text)
            assert response.status == 200 or json.loads(text)["error"]["message"]

    def _compare(self, path, key, found):
        self.answered[path] += 1
        self.compared += key in self._texts
        assert self._texts.setdefault(key, found) == found
