"""Whatever the server wrote, it takes back."""

import json
import re

import pytest

from specjax.serve.chat.history import read_messages, with_tools_listed
from specjax.text.parsers.reply import ReplyParser
from specjax.text.parsers.tool_formats import FORMATS

ARGUMENTS = '{"q": "日本"}'
CALLS = [
    {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": ARGUMENTS}} for name in "fg"
]
REPLY = {"role": "assistant", "content": None, "tool_calls": CALLS}
RESULTS = [{"role": "tool", "tool_call_id": f"call_{name}", "content": name} for name in "gf"]
TAKES_CALLS = "{{ message.tool_calls }}"


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("glm4", "openai")])
def test_a_template_with_no_place_for_calls_gets_them_as_the_model_wrote_them(name):
    [message] = read_messages([REPLY], "{{ tools }}", FORMATS[name])
    pieces = ReplyParser(None, FORMATS[name], {"f": {}, "g": {}}).push(message["content"], last=True)
    assert not message["tool_calls"]
    assert pieces == [("call", "f"), ("arguments", ARGUMENTS), ("call", "g"), ("arguments", ARGUMENTS)]


@pytest.mark.parametrize(("name", "counts"), [("hermes", [2]), ("llama3_json", [1, 1])])
def test_llama_3s_template_gets_one_call_in_a_message(name, counts):
    messages = read_messages([REPLY], TAKES_CALLS, FORMATS[name])
    assert [len(message["tool_calls"]) for message in messages] == counts
    assert messages[-1]["tool_calls"][-1]["function"] == {"name": "g", "arguments": {"q": "日本"}}


def test_harmony_gets_each_result_after_its_own_call():
    messages = read_messages([REPLY | {"reasoning": "hm"}, *RESULTS], TAKES_CALLS, FORMATS["openai"])
    ids = [message.get("tool_call_id") or message["tool_calls"][0]["id"] for message in messages]
    assert ids == ["call_g", "call_g", "call_f", "call_f"]
    assert [message.get("content") for message in messages] == ["hm", "g", None, "f"]


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up():
    reply, *results = read_messages([REPLY, *RESULTS], TAKES_CALLS, FORMATS["mistral"])
    f, g = (call["id"] for call in reply["tool_calls"])
    assert f != g and re.fullmatch("[a-z0-9]{9}", f)
    assert [result["tool_call_id"] for result in results] == [g, f]


def test_glm_gets_calls_as_metadata_and_results_as_observations():
    messages = read_messages([REPLY, RESULTS[0]], "{{ tools }}", FORMATS["glm4"])
    assert [(message["role"], message.get("metadata"), message["content"]) for message in messages] == [
        ("assistant", "f", ARGUMENTS),
        ("assistant", "g", ARGUMENTS),
        ("observation", None, "g"),
    ]


def test_phi_finds_its_tools_in_a_system_message():
    tools = [{"type": "function", "function": {"name": "f"}}]
    user = {"role": "user", "content": "hi"}
    (system, rest), listed = with_tools_listed([user], tools, "{{ message['tools'] }}", FORMATS["phi4_mini_json"])
    assert (system["role"], json.loads(system["tools"]), rest, listed) == ("system", [{"name": "f"}], user, None)
