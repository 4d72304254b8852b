import pytest

from specjax.engine.defaults import generation_defaults
from specjax.errors import ConfigError

INERT = {"_from_model_config": True, "bos_token_id": 1, "eos_token_id": [2, 7], "transformers_version": "4.42.3"}


def test_settings_take_our_names():
    same = {"temperature": 0.6, "top_k": 0, "top_p": 0.9, "min_p": 0.1}
    same |= {"repetition_penalty": 1.1, "no_repeat_ngram_size": 3}
    config = {"do_sample": True, "max_new_tokens": 9, "min_new_tokens": 2, "bad_words_ids": [[4], [5, 6]]}
    expected = {"max_tokens": 9, "min_tokens": 2, "bad_words": [[4], [5, 6]]}
    assert generation_defaults(INERT | same | config) == same | expected


def test_not_sampling_is_greedy_whatever_the_temperature():
    assert generation_defaults({"do_sample": False, "temperature": 0.6}) == {"temperature": 0}


def test_what_changes_nothing_is_skipped():
    off = {"top_k": None, "do_sample": None, "top_h": None, "suppress_tokens": [], "num_beams": 1, "typical_p": 1.0}
    assert generation_defaults(INERT | off) == {}


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_beams", 4), ("typical_p", 0.9), ("forced_eos_token_id", 0), ("unheard_of", 1), ("do_sample", "false")],
)
def test_what_we_cannot_honour_is_refused_by_name(key, value):
    with pytest.raises(ConfigError, match=key):
        generation_defaults(INERT | {key: value})
