import numpy as np
import pytest

from specjax.engine.text import Text
from specjax.engine.tokenizer import Tokenizer
from tests.tiny_tokenizers import byte_level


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


def test_only_the_doubtful_ending_is_held_back():
    tokenizer = Tokenizer(byte_level())
    text = Text(tokenizer.detokenizer([1]), ["END"], include_stop=False)
    for piece, shown in (("so EN", "so "), ("E", "EN"), ("!", "E!")):
        assert not any(text.push(token, may_stop=True) for token in tokenizer.encode(piece))
        assert text.take() == shown
