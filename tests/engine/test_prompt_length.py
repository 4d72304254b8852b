"""Refusing a prompt costs no more than reading up to the limit. The cost here is the characters that are encoded."""

import pytest
import tokenizers

from specjax.text.prompt_length import TooLongError, exceeds
from specjax.text.tokenizer import Tokenizer
from tests.tiny_tokenizers import byte_level, metaspace

HUGE = 4_000_000
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ note }}"
    "{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson if 'tool_calls' in m }}</s>{% endfor %}"
)
HI = [{"role": "user", "content": "hi"}]


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def call(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


SHAPES = {
    "words": lambda: "word " * (HUGE // 5),
    "one word": lambda: "a" * HUGE,
    "special tokens": lambda: "<s>" * (HUGE // 3),
    "one message": lambda: (user("<s>" * (HUGE // 3)), None, {}),
    "messages that each fit": lambda: (user(*["word " * 200] * (HUGE // 1000)), None, {}),
    "empty messages": lambda: (user(*[""] * 140_000), None, {}),
    "parts": lambda: (user([{"type": "text", "text": "word " * 20}] * (HUGE // 100)), None, {}),
    "tools": lambda: (HI, [{"description": "word " * 2000}] * 400, {}),
    "a call": lambda: (call('{"a": "' + "word " * (HUGE // 5)), None, {}),
    "an argument of the template": lambda: (HI, None, {"note": "word " * (HUGE // 5)}),
}


@pytest.fixture
def encoded(monkeypatch):
    sizes, encode = [], tokenizers.Tokenizer.encode_batch_fast

    def counting(self, texts, **options):
        sizes.extend(map(len, texts))
        return encode(self, texts, **options)

    monkeypatch.setattr(tokenizers.Tokenizer, "encode_batch_fast", counting)
    return sizes


@pytest.mark.parametrize("limit", [2048, 131_072])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_huge_prompt_is_read_in_small_pieces_and_only_until_it_is_too_long(shape, limit, encoded):
    tokenizer, prompt = Tokenizer(byte_level(chat_template=TEMPLATE)), SHAPES[shape]()
    with pytest.raises(TooLongError, match=f"the context holds {limit}"):
        tokenizer.encode(prompt, limit=limit) if isinstance(prompt, str) else tokenizer.chat_ids(*prompt, limit=limit)
    assert max(encoded, default=0) <= 2**14 and sum(encoded) <= 5 * limit + 2**14


@pytest.mark.parametrize("build", [byte_level, metaspace])
@pytest.mark.parametrize("unit", ["ab", "a cab ", "日本🙂", "</s>a"])
def test_a_prompt_that_just_fits_is_never_refused(build, unit):
    tokenizer, text = Tokenizer(build(chat_template=TEMPLATE)), "x" + unit * (60_000 // len(unit))
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert not exceeds(tokenizer.backend, text, len(ids))
    ids = tokenizer.encode_chat(user(text))
    assert tokenizer.chat_ids(user(text), None, {}, limit=len(ids)) == ids


def test_what_the_template_leaves_out_does_not_count():
    tokenizer = Tokenizer(byte_level(chat_template="{{ messages[0].content.split('</think>')[-1] }}"))
    messages = [{"role": "assistant", "content": "hm " * 50_000 + "</think>so"}]
    assert tokenizer.backend.decode(tokenizer.chat_ids(messages, None, {}, limit=9)) == "so"
