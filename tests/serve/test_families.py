"""Replies in a family's own special tokens, from the tokenizer to the client."""

import pytest

from specjax.text.end_of_turn import end_of_turn_ids
from tests.serve.scripted import WEATHER, Script
from tests.tiny_models import tiny_model

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"]
GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
MISTRAL = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"]
REPLIES = {
    "gpt-oss": (
        HARMONY,
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        '<|constrain|>json<|message|>{"city": "Oslo"}',
    ),
    "Gemma 4": (GEMMA, '<|channel>thought\nhm<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'),
    "Mistral": (MISTRAL, '[THINK]hm[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'),
}


def template_that_knows(*texts):
    return "{# tools " + " ".join(texts) + " #}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}a:"


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", REPLIES)
def test_special_tags_are_read_in_a_reply_and_are_text_in_a_message(family, strict):
    special, reply = REPLIES[family]
    script = Script(reply, template=template_that_knows(*special, reply), special=special)
    messages = [{"role": "user", "content": " ".join(special)}]
    tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": strict}}]
    answer = script.run(
        lambda clients: clients.openai.chat.completions.create(model="m", messages=messages, tools=tools)
    )
    [choice] = answer.choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning, choice.message.content) == ("tool_calls", "hm", None)
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')
    assert max(script.requests[0].prompt) < 320


@pytest.mark.parametrize("special", [HARMONY, GEMMA])
def test_the_token_that_awaits_a_result_ends_the_turn(special):
    tokenizer = Script(template=template_that_knows(*special), special=special).llm.tokenizer
    assert tokenizer.backend.token_to_id(special[-1]) in end_of_turn_ids(tiny_model(vocab_size=330).config, tokenizer)


def test_a_format_that_only_the_tokenizer_declares_is_read_and_cannot_be_required():
    script = Script('So.<go>weather{"city": "Oslo"}<done>', template=template_that_knows(), special=["<go>", "<done>"])
    field = {"open_pattern": r"<go>(?P<name>\w+)", "close": "<done>", "content": "json", "repeats": True}
    field["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    script.llm.tokenizer._hf.response_template = {"start_anchor": "a:", "fields": {"tool_calls": field, "content": {}}}
    body = {"messages": [{"role": "user", "content": "?"}], "tools": TOOLS}

    async def run(clients):
        refused = await clients.http.post("/v1/chat/completions", json=body | {"tool_choice": "required"})
        assert refused.status == 400 and "response_template" in await refused.text()
        return (await clients.openai.chat.completions.create(model="m", **body)).choices[0].message

    message = script.run(run)
    assert (message.content, message.tool_calls[0].function.arguments) == ("So.", '{"city": "Oslo"}')
