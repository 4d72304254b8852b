"""`/v1/messages`, through Anthropic's client."""

import anthropic
import pydantic
import pytest

from specjax import GenerationError
from tests.serve.scripted import WEATHER, Script, call

TOOLS = [{"name": "weather", "input_schema": WEATHER, "cache_control": {"type": "ephemeral"}}]
ASKED = [{"role": "user", "content": "Weather?"}]
CALLING = f"<think>\nTwo cities.\n</think>\n\nLooking.\n{call('Oslo')}\n{call('Rome')}"


def gist(message):
    fields = {"type", "text", "thinking", "name", "input"}
    blocks = [block.model_dump(include=fields) for block in message.content]
    return message.stop_reason, message.stop_sequence, message.usage, blocks


async def both_ways(client, **fields):
    """The whole message, once the client has put the same one together from a stream."""
    fields = {"model": "m", "max_tokens": 300, "messages": ASKED} | fields
    whole = await client.messages.create(**fields)
    async with client.messages.stream(**fields) as stream:
        assert gist(await stream.get_final_message()) == gist(whole)
    return whole


def test_a_tool_loop_sends_back_thinking_calls_and_results():
    script = Script(CALLING, CALLING, "Cold.", "Cold.")
    fields = {"system": [{"type": "text", "text": "Be brief."}], "tools": TOOLS, "thinking": {"type": "adaptive"}}

    async def loop(clients):
        first = await both_ways(clients.anthropic, **fields)
        thought, text, oslo, rome = first.content
        assert (first.stop_reason, thought.thinking, text.text) == ("tool_use", "Two cities.", "Looking.")
        assert (oslo.name, oslo.input, rome.input) == ("weather", {"city": "Oslo"}, {"city": "Rome"})
        results = [
            {"type": "tool_result", "tool_use_id": oslo.id, "content": [{"type": "text", "text": "cold"}]},
            {"type": "tool_result", "tool_use_id": rome.id, "content": "unknown", "is_error": True},
            {"type": "text", "text": "Go on."},
        ]
        messages = [*ASKED, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        counted = await clients.anthropic.messages.count_tokens(model="m", messages=messages, **fields)
        return counted, await both_ways(clients.anthropic, messages=messages, **fields)

    counted, last = script.run(loop)
    assert (last.stop_reason, last.content[0].text) == ("end_turn", "Cold.")
    assert counted.input_tokens == last.usage.input_tokens == len(script.requests[-1].prompt)
    assert script.prompts[-1].startswith("[weather]system:Be brief.</s>user:Weather?</s>assistant:<think>Two cities.")
    assert script.prompts[-1].endswith('"Rome"}}</s>tool:cold</s>tool:Error:\nunknown</s>user:Go on.</s>assistant:')


def test_the_clients_own_runner_goes_through_a_loop():
    script = Script(call("Oslo"), "Cold.")

    @anthropic.beta_async_tool
    async def weather(city: str) -> str:
        """The weather in a city."""
        return f"{city} is cold"

    async def run(clients):
        runner = clients.anthropic.beta.messages.tool_runner(model="m", max_tokens=300, messages=ASKED, tools=[weather])
        return await runner.until_done()

    assert script.run(run).content[0].text == "Cold."
    assert "tool:Oslo is cold</s>" in script.prompts[-1]


@pytest.mark.parametrize(
    ("reply", "fields", "ending"),
    [
        ("a, b", {"stop_sequences": [","]}, ("stop_sequence", ",")),
        ("a, b", {"max_tokens": 2}, ("max_tokens", None)),
        ("1" * 1024, {"max_tokens": 2000}, ("model_context_window_exceeded", None)),
        (call("Oslo"), {"max_tokens": 50, "tools": TOOLS}, ("max_tokens", None)),
    ],
)
def test_a_message_says_why_it_ended(reply, fields, ending):
    message = Script(reply, reply).run(lambda clients: both_ways(clients.anthropic, **fields))
    assert (message.stop_reason, message.stop_sequence) == ending


def test_a_last_message_of_the_assistants_is_continued():
    script = Script(" cold.", " cold.")
    messages = [*ASKED, {"role": "assistant", "content": "It is"}]
    message = script.run(lambda clients: both_ways(clients.anthropic, messages=messages))
    assert (script.prompts[0], message.content[0].text) == ("user:Weather?</s>assistant:It is", " cold.")


def test_a_format_and_a_choice_of_tool_are_enforced():
    class Report(pydantic.BaseModel):
        hot: bool

    script = Script('{"hot": true}', call("Oslo"))
    fields = {"model": "m", "max_tokens": 300, "messages": ASKED}

    async def run(clients):
        parsed = await clients.anthropic.messages.parse(output_format=Report, **fields)
        assert parsed.parsed_output == Report(hot=True) and script.params.json_schema["required"] == ["hot"]
        await clients.anthropic.messages.create(tools=TOOLS, tool_choice={"type": "any"}, **fields)
        assert script.params.grammar_kind

    script.run(run)


def test_errors_and_models_have_anthropics_shapes():
    refused = [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages must not be empty"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, r"messages\[0\].content\[0\].type"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, r"tools\[0\].type"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens"),
        ({"container": "a"}, "container is not supported"),
    ]
    fields = {"model": "m", "max_tokens": 9, "messages": ASKED}

    async def run(clients):
        client = clients.anthropic
        assert [model.id async for model in client.models.list()] == ["m"]
        for extra, cause in refused:
            with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
                await client.messages.create(extra_body=extra, **fields)
            assert caught.value.body["error"]["type"] == "invalid_request_error" and caught.value.request_id
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await client.with_options(api_key="wrong").messages.create(**fields)
        with pytest.raises(anthropic.APIStatusError, match="The card is gone"):
            async for _ in await client.messages.create(stream=True, **fields):
                pass

    Script(GenerationError("The card is gone.")).run(run)
