import numpy as np
import pytest

from specjax.text.output_text import Text
from specjax.text.tokenizer import Tokenizer
from tests.tiny_tokenizers import byte_level, metaspace


@pytest.mark.parametrize("include", [False, True])
def test_a_stream_never_shows_what_a_stop_string_then_takes_back(include):
    tokenizer, random, stopped = Tokenizer(byte_level()), np.random.default_rng(0), 0
    for _ in range(300):
        whole, stop = ("".join(random.choice(list("ab日🙂"), size)) for size in (30, random.integers(1, 5)))
        text, pieces = Text(tokenizer.detokenizer([1]), [stop], include_stop=include), []
        for token in tokenizer.encode(whole):
            if text.push(token, may_stop=True):
                break
            pieces.append(text.take() if random.random() < 0.5 else "")
        text.end()
        expected = whole.partition(stop)
        assert "".join(pieces) + text.take() == text.whole == expected[0] + expected[1] * include
        stopped += stop in whole
    assert 100 < stopped < 280


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("build", [byte_level, metaspace])
@pytest.mark.parametrize(
    ("stops", "written", "before", "met"),
    [
        (["<s>"], "ab<s>cd", "ab", "<s>"),
        (["b\n<s>us"], "ab\n<s>user", "a", "b\n<s>us"),
        (["<s>user", "xy"], "a<s>use<unk>d x<s>y", "aused ", "xy"),
        (["s>", "<"], "a<s>b", "ab", None),
        (["<s><s>"], "a<s>b<s><unk><s>", "ab", "<s><s>"),
    ],
)
def test_a_stop_string_sees_the_special_tokens_that_it_names_and_no_others(build, include, stops, written, before, met):
    tokenizer = Tokenizer(build())
    prompt = tokenizer.encode("say:")
    text, pieces = Text(tokenizer.detokenizer(prompt), stops, include_stop=include), []
    for token in tokenizer.encode(f"say:{written}")[len(prompt) :]:
        if stop := text.push(token, may_stop=True):
            break
        pieces.append(text.take())
    text.end()
    assert stop == met
    assert "".join(pieces) + text.take() == text.whole == before + (met or "") * include


def test_only_the_doubtful_ending_is_held_back():
    tokenizer = Tokenizer(byte_level())
    text = Text(tokenizer.detokenizer([1]), ["END"], include_stop=False)
    for piece, shown in (("so EN", "so "), ("E", "EN"), ("!", "E!")):
        assert not any(text.push(token, may_stop=True) for token in tokenizer.encode(piece))
        assert text.take() == shown
