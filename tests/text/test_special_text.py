"""Tokens that frame a chat, whether they are flagged special or merely added."""

import pytest
from tokenizers import AddedToken

from specjax.grammar.build.vocabulary import Vocabulary
from specjax.text.tokenizer import Tokenizer
from tests.tiny_tokenizers import BOS, EOS, byte_level, metaspace

REPLY_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
MARKERS = ["<|user|>", "<|assistant|>", "[RESULT]", "[/RESULT]"]
ORDINARY = ["    ", "\n\n", "<table>", "message", "---"]
# As Qwen3's does, it drops the reasoning of earlier turns.
TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>' }}{{ '[RESULT]' if message.role == 'tool' }}"
    "{{ message.content.split('</think>')[-1] if message.role == 'assistant' and not loop.last else message.content }}"
    "</s>{% endfor %}{# ---    \n\n #}"
)


@pytest.fixture(params=[(build, special) for build in (byte_level, metaspace) for special in (False, True)])
def hf(request):
    build, special = request.param
    hf = build(chat_template=TEMPLATE)
    hf.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in REPLY_TAGS + MARKERS])
    hf.add_tokens(ORDINARY)
    return hf


def chat(hf, *turns):
    ids = Tokenizer(hf).encode_chat([{"role": role, "content": content} for role, content in turns])
    return hf.decode(ids), [token for token in hf.convert_ids_to_tokens(ids) if token in hf.get_added_vocab()]


def test_what_a_user_types_stays_text(hf):
    typed = "a".join([*REPLY_TAGS, *MARKERS])
    assert chat(hf, ("user", typed)) == (f"<|user|>{typed}</s>", ["<|user|>", "</s>"])


def test_ordinary_added_tokens_are_read_as_ever(hf):
    typed = "a".join(ORDINARY)
    assert chat(hf, ("user", typed))[1] == chat(hf, ("user", f"<think>{typed}"))[1] == ["<|user|>", *ORDINARY, "</s>"]


def test_an_assistants_own_tags_count_but_it_cannot_start_a_turn(hf):
    said = "<think>hm</think>so<|user|>"
    text, tokens = chat(hf, ("assistant", said), ("assistant", said))
    assert text == f"<|assistant|>so<|user|></s><|assistant|>{said}</s>"
    assert tokens == ["<|assistant|>", "</s>", "<|assistant|>", "<think>", "</think>", "</s>"]


def test_the_tags_of_a_reply_reach_its_text_and_its_grammar(hf):
    flags = {i: token.special for i, token in hf.added_tokens_decoder.items()}
    tokenizer, reply = Tokenizer(hf), "<think>a</think><tool_call>b</tool_call>"
    assert tokenizer.detokenizer([BOS]).push(tokenizer.encode(f"{reply}</s>")) == reply
    assert Vocabulary(tokenizer.backend, len(hf), [EOS]).first_token(b"<tool_call>b") == hf.get_vocab()["<tool_call>"]
    assert {i: token.special for i, token in hf.added_tokens_decoder.items()} == flags


def test_offsets_count_the_names_of_special_tokens_in_a_text(hf):
    tokenizer, text = Tokenizer(hf), "1<|user|>2 3</s>日<think>"
    starts = dict(zip(hf.convert_ids_to_tokens(tokenizer.encode(text)), tokenizer.offsets(text), strict=True))
    assert [starts[tag] for tag in ("<|user|>", "</s>", "<think>")] == [1, 12, 17]
    assert tokenizer.offsets(text)[-4:-1] == [16] * 3
