import dataclasses

import pytest

from specjax import SamplingParams
from specjax.text.end_of_turn import end_of_turn_ids
from specjax.text.tokenizer import Tokenizer
from tests.tiny_tokenizers import EOS, byte_level

END = 300


@pytest.fixture
def ends(model):
    def find(template, configured=(0,), vocab_size=320, **named):
        hf = byte_level(300, template)
        hf.add_tokens(["<|end|>", "<|start|>", "</think>"], special_tokens=True)
        hf._set_model_specific_special_tokens(named)
        config = dataclasses.replace(model.config, eos_token_ids=configured, vocab_size=vocab_size)
        return end_of_turn_ids(config, Tokenizer(hf))

    return find


def closing_with(text):
    return "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}" + text + "{% endfor %}"


def test_the_tokenizers_ends_count_beside_those_of_the_configs(ends, model):
    assert ends(None) == (0, EOS)
    assert ends(None, configured=(7, EOS)) == (7, EOS)
    assert ends(None, configured=()) == (EOS,)
    assert ends(None, eot_token="<|end|>") == (0, EOS, END)
    assert end_of_turn_ids(model.config, None) == model.config.eos_token_ids


@pytest.mark.parametrize("text", ["<|end|>", " <|end|>\n<|start|>"])
def test_so_does_the_token_with_which_the_template_closes_a_reply(ends, text):
    assert ends(closing_with(text)) == (0, EOS, END)


@pytest.mark.parametrize("text", ["\n", "\n###<|end|>", "</think>", "{{ raise_exception('no') }}"])
def test_no_other_token_of_the_template_does(ends, text):
    assert ends(closing_with(text)) == (0, EOS)


def test_a_request_stops_at_all_of_them(make_llm, model):
    llm = make_llm(None, target=model.configured(eos_token_ids=(0,)))
    [request] = llm._input_processor.requests("hi", SamplingParams())
    assert request.stop_tokens == (0, EOS)


def test_an_end_that_the_model_cannot_write_is_left_out(ends):
    assert ends(closing_with("<|end|>"), vocab_size=END) == (0, EOS)
