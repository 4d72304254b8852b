import pytest
from transformers import GenerationConfig

from specjax import SamplingParams
from specjax.engine.params import defaults
from specjax.engine.params.defaults import generation_defaults
from specjax.errors import ConfigError

INERT = {"_from_model_config": True, "bos_token_id": 1, "eos_token_id": [2, 7], "transformers_version": "4.42.3"}


def test_settings_take_our_names():
    same = {"temperature": 0.6, "top_k": 0, "top_p": 0.9, "min_p": 0.1}
    same |= {"repetition_penalty": 1.1, "no_repeat_ngram_size": 3, "presence_penalty": 1.5, "frequency_penalty": 0.2}
    config = {"do_sample": True, "max_new_tokens": 9, "min_new_tokens": 2, "bad_words_ids": [[4], [5, 6]]}
    expected = {"max_tokens": 9, "min_tokens": 2, "bad_words": [[4], [5, 6]]}
    assert generation_defaults(INERT | same | config) == same | expected


def test_not_sampling_is_greedy_whatever_the_temperature():
    assert generation_defaults({"do_sample": False, "temperature": 0.6}) == {"temperature": 0}


def test_stops_suppressed_tokens_and_biases_become_our_controls():
    config = {"stop_strings": ["x"], "bad_words_ids": [[4, 5]], "suppress_tokens": [6], "sequence_bias": [[[7], -2.0]]}
    assert generation_defaults(config) == {"stop": ["x"], "bad_words": [[4, 5], [6]], "logit_bias": {7: -2.0}}


def test_other_keys_are_passed_over_with_one_line_that_names_them(caplog):
    config = {"chat_format": "chatml", "max_time": 9.0, "typical_p": 0.9, "do_sample": False}
    assert generation_defaults(INERT | config) == {"temperature": 0}
    assert caplog.messages == ["Passing over 'chat_format', 'max_time', 'typical_p' in generation_config.json."]


def test_every_setting_of_transformers_has_been_thought_about():
    harmless = {"max_time", "num_return_sequences", "continuous_batching_config"}
    speculation = {"assistant_early_exit", "assistant_ensemble_weight", "speculation_type", "use_mtp"}
    known = {*defaults._OUR_NAMES, *defaults._TRANSLATED, *defaults._LACKED, *defaults._INERT}
    assert {name for name in vars(GenerationConfig()) if name[0] != "_"} - known <= harmless | speculation


def test_a_default_min_tokens_gives_way_to_the_callers_max_tokens():
    taken = generation_defaults({"min_new_tokens": 20})
    assert [SamplingParams(max_tokens=most).with_defaults(taken).min_tokens for most in (5, 50, None)] == [5, 20, 20]


def test_what_changes_nothing_is_skipped(caplog):
    off = {"top_k": None, "do_sample": None, "top_h": None, "suppress_tokens": [], "num_beams": 1, "typical_p": 1.0}
    assert generation_defaults(INERT | off) == {} and not caplog.messages


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("num_beams", 4), ("typical_p", 0.9), ("forced_eos_token_id", 0), ("do_sample", "false"), ("top_p", 7)),
        *(("sequence_bias", [[[1, 2], 1.0]]), ("sequence_bias", [[1, 1.0]]), ("suppress_tokens", 3), ("top_h", 0.4)),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(key, value):
    with pytest.raises(ConfigError, match=key):
        generation_defaults(INERT | {key: value})
