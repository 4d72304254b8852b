"""What each way of asking for more or less thought tells the template and the engine."""

import pytest

from specjax import SpecjaxError
from specjax.grammar import Thoughts
from specjax.serve.anthropic.messages import Messages
from specjax.serve.openai.chat import Chat
from specjax.serve.openai.responses import Responses
from tests.grammar_walks import accepts, compile_with
from tests.serve.scripted import Script, served_with
from tests.tiny_tokenizers import byte_level

ASKED = [{"role": "user", "content": "?"}]
TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
TEMPLATES = {
    "switch": TURNS + "a:{{ '<think></think>' if enable_thinking is false }}",
    "always": TURNS + "{# </think> #}a:<think>",
    "levels": "{{ reasoning_effort }};" + TURNS + "{# <|channel|>analysis<|message|> <|call|> #}a:",
    "never": TURNS + "a:",
}
ANALYSIS = "<|channel|>analysis<|message|>"


def read(kind, template, **body):
    """The prompt's text, and the engine's parameters."""
    served = served_with(TEMPLATES[template])
    start = {"input": "?"} if kind is Responses else {"messages": ASKED, "max_tokens": 99}
    exchange = kind(start | body, served)
    return served.tokenizer.backend.decode(exchange.prompts[0], skip_special_tokens=False), exchange.params


def enabled(budget):
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


@pytest.mark.parametrize(
    ("kind", "template", "body", "prompt", "thought"),
    [
        (Chat, "switch", {}, "u:?;a:", ("<think>", "</think>", None)),
        (Chat, "switch", {"reasoning_effort": "none"}, "u:?;a:<think></think>", (None, None, None)),
        (Chat, "switch", {"reasoning_effort": "low"}, "u:?;a:", ("<think>", "</think>", 1024)),
        (Chat, "switch", {"reasoning_effort": "low", "thinking_token_budget": 5}, "u:?;a:", ("<think>", "</think>", 5)),
        (
            Chat,
            "switch",
            {"reasoning_effort": "none", "thinking_token_budget": 5},
            "u:?;a:<think></think>",
            (None, None, None),
        ),
        (Chat, "always", {"reasoning_effort": "high"}, "u:?;a:<think>", (None, "</think>", None)),
        (Chat, "always", {"reasoning_effort": "none"}, "u:?;a:<think>", (None, "</think>", 0)),
        (Chat, "levels", {"reasoning_effort": "low"}, "low;u:?;a:", (ANALYSIS, "<|end|>", None)),
        (Chat, "levels", {"reasoning_effort": "none"}, ";u:?;a:", (ANALYSIS, "<|end|>", 0)),
        (Chat, "never", {"reasoning_effort": "none"}, "u:?;a:", (None, None, None)),
        (Responses, "switch", {"reasoning": {"effort": "medium"}}, "u:?;a:", ("<think>", "</think>", 4096)),
        (Responses, "always", {"thinking_token_budget": 7}, "u:?;a:<think>", (None, "</think>", 7)),
        (Messages, "switch", {}, "u:?;a:<think></think>", (None, None, None)),
        (Messages, "switch", enabled(7), "u:?;a:", ("<think>", "</think>", 7)),
        (Messages, "always", {}, "u:?;a:<think>", (None, "</think>", None)),
        (Messages, "always", {"thinking": {"type": "disabled"}}, "u:?;a:<think>", (None, "</think>", 0)),
        (Messages, "levels", {"output_config": {"effort": "high"}}, "high;u:?;a:", (ANALYSIS, "<|end|>", None)),
        (Messages, "never", enabled(7), "u:?;a:", (None, None, None)),
    ],
)
def test_an_effort_or_a_budget_reaches_the_template_or_the_engine(kind, template, body, prompt, thought):
    text, params = read(kind, template, **body)
    assert (text, (params.reasoning_start, params.reasoning_end, params.thinking_token_budget)) == (prompt, thought)


@pytest.mark.parametrize(
    ("template", "body"),
    [
        ("never", {"reasoning_effort": "low"}),
        ("never", {"thinking_token_budget": 5}),
        ("always", {"thinking_token_budget": -1}),
        ("switch", {"thinking_token_budget": "many", "reasoning_effort": "none"}),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(template, body):
    with pytest.raises(SpecjaxError, match=next(iter(body))):
        read(Chat, template, **body)


@pytest.mark.parametrize(
    ("template", "message", "prompt", "end", "prefix"),
    [
        ("always", {"reasoning": "so </s>"}, "u:?;a:<think>so </s>", "</think>", ""),
        ("switch", {"content": "<think>so"}, "u:?;a:<think>\nso", "</think>", ""),
        ("switch", {"content": "<think>so</think> ["}, "u:?;a:<think>\nso</think> [", None, "["),
        ("always", {"content": "[1"}, "u:?;a:[1", None, "[1"),
        ("levels", {"content": "[1"}, ";u:?;a:[1", None, "[1"),
    ],
)
def test_a_continued_message_leaves_the_reply_in_its_thought_or_in_its_answer(template, message, prompt, end, prefix):
    messages = [*ASKED, {"role": "assistant", **message}]
    text, params = read(Chat, template, messages=messages, continue_final_message=True, guided_json={"type": "array"})
    assert (text, params.reasoning_start, params.reasoning_end, params.grammar_prefix) == (prompt, None, end, prefix)


def test_harmony_holds_the_final_message_to_a_schema_with_or_without_a_thought():
    _, params = read(Chat, "levels", guided_json={"type": "integer"})
    tokenizer = byte_level(260).backend_tokenizer
    thoughts = Thoughts(params.reasoning_start, params.reasoning_end)
    automaton = compile_with(tokenizer, 260)("structural_tag", params.structural_tag, thoughts=thoughts)
    for before in ("", f"{ANALYSIS}hm<|end|><|start|>assistant"):
        answers = [accepts(automaton, tokenizer, f"{before}<|channel|>final<|message|>{text}") for text in ("12", "x")]
        assert answers == [True, False]


def test_a_stop_leaves_the_thought_alone_which_is_counted_and_can_be_hidden():
    script = Script(*["<think>1,2</think>3,4"] * 2)
    thought = len(byte_level().encode("<think>1,2</think>", add_special_tokens=False))

    async def run(clients):
        extra = {"include_reasoning": False}
        chat = await clients.openai.chat.completions.create(model="m", messages=ASKED, stop=",", extra_body=extra)
        assert chat.choices[0].message.to_dict() == {"role": "assistant", "content": "3", "refusal": None}
        assert chat.usage.completion_tokens_details.reasoning_tokens == thought
        fields = {"model": "m", "messages": ASKED, "max_tokens": 99, "stop_sequences": [","]}
        message = await clients.anthropic.messages.create(**fields, **enabled(50))
        assert (message.content[0].thinking, message.content[1].text) == ("1,2", "3")
        assert message.usage.output_tokens_details.thinking_tokens == thought

    script.run(run)
