"""`/v1/responses`, through OpenAI's client and its Agents SDK."""

import agents
import openai
import pydantic
import pytest

from specjax import GenerationError
from tests.serve.scripted import WEATHER, Script, call

agents.set_tracing_disabled(True)

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]
CALLING = f"<think>\nTwo cities.\n</think>\n\nLooking.\n{call('Oslo')}\n{call('Rome')}"


class Report(pydantic.BaseModel):
    hot: bool


def gist(response):
    items = [item.to_dict(warnings=False) for item in response.output]
    for item in items:
        for part in [item, *item.get("content", ())]:
            for name in ("id", "call_id", "parsed", "parsed_arguments"):
                part.pop(name, None)
    return response.status, response.usage, items


async def both_ways(client, **fields):
    """The whole response, once the client has put the same one together from a stream."""
    whole = await client.responses.create(model="m", **fields)
    async with client.responses.stream(model="m", **fields) as stream:
        events = [event async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert gist(events[-1].response) == gist(whole)
    for index, item in enumerate(whole.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
    return whole


def test_a_tool_loop_sends_back_reasoning_calls_and_results():
    script = Script(CALLING, CALLING, "Cold, hot.", "Cold, hot.")

    async def loop(clients):
        history = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Weather?"}]
        first = await both_ways(clients.openai, instructions="Be brief.", input=history, tools=TOOLS)
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (first.output[0].content[0].text, first.output_text) == ("Two cities.", "Looking.")
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "ok"} for item in first.output[2:]
        ]
        return await both_ways(clients.openai, input=[*history, *first.output, *results], tools=TOOLS)

    last = script.run(loop)
    assert (last.status, last.output_text, last.usage.input_tokens) == (
        "completed",
        "Cold, hot.",
        len(script.requests[-1].prompt),
    )
    assert script.prompts[0] == "[weather]system:Be brief.\nBe kind.</s>user:Weather?</s>assistant:"
    calls = "".join(f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Rome"))
    assert script.prompts[-1].endswith(f"<think>Two cities.</think>Looking.{calls}</s>tool:ok</s>tool:ok</s>assistant:")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_an_agent_runs_with_its_defaults(kind, streamed):
    script = Script(CALLING, '<think>So.</think>{"hot": true}')
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        asked.append(city)
        return f"{city} is hot"

    async def run(clients):
        agent = agents.Agent(
            "a", instructions="Help.", model=kind("m", clients.openai), tools=[weather], output_type=Report
        )
        if not streamed:
            return await agents.Runner.run(agent, "Weather?")
        result = agents.Runner.run_streamed(agent, "Weather?")
        async for _ in result.stream_events():
            pass
        return result

    assert script.run(run).final_output == Report(hot=True)
    assert sorted(asked) == ["Oslo", "Rome"] and script.params.grammar_kind
    assert script.prompts[-1].endswith("tool:Oslo is hot</s>tool:Rome is hot</s>assistant:")


def test_a_format_is_enforced_and_other_controls_are_passed_on():
    script = Script('{"hot": false}')
    fields = {"model": "m", "input": "Hot?", "temperature": 0.5, "extra_body": {"top_k": 3}}
    response = script.run(lambda clients: clients.openai.responses.parse(text_format=Report, **fields))
    assert response.output_parsed == Report(hot=False)
    assert (script.params.json_schema["required"], script.params.temperature, script.params.top_k) == (["hot"], 0.5, 3)


def test_a_reply_that_is_cut_short_is_incomplete():
    script = Script(call("Oslo"), call("Oslo"))
    response = script.run(lambda clients: both_ways(clients.openai, input="?", tools=TOOLS, max_output_tokens=50))
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in response.output] == [("function_call", "incomplete")]


def test_a_failure_ends_a_stream_as_failed():
    async def run(clients):
        return [event async for event in await clients.openai.responses.create(model="m", input="?", stream=True)]

    created, _, failed = Script(GenerationError("The card is gone.")).run(run)
    assert (created.type, failed.type) == ("response.created", "response.failed")
    assert failed.response.error.message == "The card is gone."


def test_what_cannot_be_honoured_is_refused_by_name():
    refused = [
        ({"previous_response_id": "resp_1"}, "stores none"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, r"input\[0\].type must be"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, r"input\[0\].content\[0\].type"),
        ({"input": []}, "input must not be empty"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "not in tools"),
        ({"background": True}, "background is supported only as false"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"n": 2}, "n is not supported"),
    ]

    async def run(clients):
        for fields, cause in refused:
            with pytest.raises(openai.BadRequestError, match=cause):
                await clients.openai.responses.create(model="m", input="?", extra_body=fields)
        with pytest.raises(openai.NotFoundError):
            await clients.openai.responses.create(model="other", input="?")

    Script().run(run)
