import random

import pytest
from tokenizers.processors import TemplateProcessing

from specjax.text.tokenizer import Tokenizer
from specjax.train.data import long_text
from tests.tiny_tokenizers import BOS, EOS, byte_level, metaspace

WORDS = ["the", "quick", "fox", "hello", "é", "猫", "🙂", "</s>", "123", " ", " ", " ", "   ", "\n", "\n\n", "."]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(long_text, "_CHUNK", 400)


@pytest.mark.parametrize("start", ["", "<s>", " "])
@pytest.mark.parametrize("make", [byte_level, metaspace])
def test_chunks_give_the_ids_of_the_whole(make, start):
    tokenizer = Tokenizer(make())
    text = start + "".join(random.Random(0).choices(WORDS, k=10_000))
    assert long_text.encode_long(tokenizer, text).tolist() == tokenizer.encode(text)


def test_a_token_that_ends_a_text_comes_once():
    made = byte_level()
    specials = [("<s>", BOS), ("</s>", EOS)]
    made.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=specials)
    ids = long_text.encode_long(Tokenizer(made), "some words " * 200).tolist()
    assert ids == made.encode("some words " * 200) and ids[-1] == EOS


def test_no_text_is_lost_where_no_cut_is_clean(monkeypatch):
    monkeypatch.setattr(long_text, "_TRIES", 0)
    made = byte_level()
    text = "".join(random.Random(0).choices(WORDS[:4], k=10_000))
    assert made.decode(long_text.encode_long(Tokenizer(made), text)[1:]) == text
