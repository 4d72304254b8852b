from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.text.tokenizer import Tokenizer
from tests.tiny_tokenizers import BOS, EOS, byte_level, metaspace

REPLACEMENT = "\ufffd"
texts = st.text("ab z.\n日本語🙂👩\u200d🔬“”é", max_size=24)
cuts = st.lists(st.integers(0, 60), max_size=30).map(sorted)
seeded = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.fixture(scope="module", params=[byte_level, metaspace])
def tokenizer(request):
    return Tokenizer(request.param())


def pieces(tokenizer, prompt_ids, ids, cuts=()):
    detokenizer = tokenizer.detokenizer(prompt_ids)
    return [*(detokenizer.push(ids[start:end]) for start, end in pairwise([0, *cuts, None])), detokenizer.flush()]


def split(tokenizer, prompt, text):
    prompt_ids, all_ids = tokenizer.encode(prompt), tokenizer.encode(prompt + text)
    assert all_ids[: len(prompt_ids)] == prompt_ids
    return prompt_ids, all_ids[len(prompt_ids) :]


@seeded
@given(text=texts, cuts=cuts)
def test_pieces_join_to_the_text_however_the_runs_fall(tokenizer, text, cuts):
    *pushed, flushed = pieces(tokenizer, *split(tokenizer, "say:", text), cuts)
    assert "".join(pushed) == text
    assert flushed == ""


@seeded
@given(ids=st.lists(st.integers(0, 340), max_size=60), cuts=cuts)
def test_any_ids_give_one_text_however_the_runs_fall(tokenizer, ids, cuts):
    prompt_ids = tokenizer.encode("say:")
    assert "".join(pieces(tokenizer, prompt_ids, ids, cuts)) == "".join(pieces(tokenizer, prompt_ids, ids))


@pytest.mark.parametrize("prompt", ["once", "line\n", "日本", f"damaged {REPLACEMENT}"])
def test_a_continuation_keeps_its_leading_space_and_never_repeats_the_prompt(tokenizer, prompt):
    assert pieces(tokenizer, *split(tokenizer, prompt, " upon a time")) == [" upon a time", ""]


def test_text_after_a_bare_bos_gains_no_space(tokenizer):
    assert pieces(tokenizer, *split(tokenizer, "", "once upon")) == ["once upon", ""]


def test_special_tokens_and_ids_past_the_table_give_no_text(tokenizer):
    prompt_ids, ids = split(tokenizer, "say:", " 日 b")
    noisy = np.array([[token_id, BOS, 320, EOS, 100_000] for token_id in ids]).ravel()
    assert pieces(tokenizer, [*prompt_ids, 320], noisy) == [" 日 b", ""]


def test_a_character_is_held_until_it_is_whole(tokenizer):
    assert pieces(tokenizer, *split(tokenizer, "say:", "🙂"), cuts=[1, 2, 3]) == ["", "", "", "🙂", ""]


def test_flush_gives_what_is_held_once(tokenizer):
    prompt_ids, ids = split(tokenizer, "say:", "日本")
    detokenizer = tokenizer.detokenizer(prompt_ids)
    assert detokenizer.push(ids[:-2]) == "日"
    assert detokenizer.flush() == REPLACEMENT
    assert detokenizer.flush() == ""


def test_a_stray_byte_spoils_nothing_around_it(tokenizer):
    prompt_ids, ids = split(tokenizer, "say:", "日本 and 語")
    del ids[3:5]
    assert "".join(pieces(tokenizer, prompt_ids, ids)) == f"日{REPLACEMENT} and 語"
