"""Whatever the server wrote, it takes back."""

import pytest

from specjax.serve.openai.history import read_messages
from specjax.text.parsers.tool_formats import FORMATS
from specjax.text.parsers.tool_parser import ToolCallParser

CALLS = [{"type": "function", "function": {"name": name, "arguments": '{"q": "日本"}'}} for name in "fg"]
REPLY = {"role": "assistant", "content": None, "tool_calls": CALLS}


@pytest.mark.parametrize("name", FORMATS)
def test_a_template_with_no_place_for_calls_gets_them_as_the_model_wrote_them(name):
    [message] = read_messages([REPLY], "{{ tools }}", FORMATS[name])
    content, calls = ToolCallParser(FORMATS[name], "fg", parallel=True).push(message["content"], last=True)
    assert not content and not message["tool_calls"]
    assert [call["function"] for call in calls] == [call["function"] for call in CALLS]


@pytest.mark.parametrize(("name", "counts"), [("hermes", [2]), ("llama3_json", [1, 1])])
def test_llama_3s_template_gets_one_call_in_a_message(name, counts):
    messages = read_messages([REPLY], "{{ message.tool_calls }}", FORMATS[name])
    assert [len(message["tool_calls"]) for message in messages] == counts
    assert messages[-1]["tool_calls"][-1]["function"] == {"name": "g", "arguments": {"q": "日本"}}
