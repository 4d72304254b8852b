"""A checkpoint's generation_config.json as default sampling parameters."""

from collections.abc import Mapping
from typing import Any

from specjax.errors import ConfigError

_OUR_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "bad_words_ids": "bad_words",
}

# Settings that we lack, with the value at which each does nothing.
_OFF = {
    "min_length": 0,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
}

_INERT = frozenset(
    {
        # The model's own configuration takes these in. Checkpoints repeat their context length as `max_length`.
        *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "max_length"),
        # These act only on beams.
        *("length_penalty", "early_stopping", "diversity_penalty", "renormalize_logits"),
        # How transformers runs, and what it returns beside the ids.
        *("transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len"),
        *("compile_config", "disable_compile", "low_memory", "prefill_chunk_size", "remove_invalid_values"),
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
        # Its own speculation.
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "is_assistant"),
        *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    }
)


def generation_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments for `SamplingParams`, which checks their ranges. What the file leaves out keeps our default."""
    given = {
        key: value
        for key, value in config.items()
        if value not in (None, []) and key not in _INERT and not key.startswith("_")
    }
    samples = given.pop("do_sample", True)
    if not isinstance(samples, bool):
        raise ConfigError(f"do_sample in generation_config.json must be true or false, not {samples!r}")
    for key, value in given.items():
        if key not in _OUR_NAMES and value != _OFF.get(key):
            raise ConfigError(
                f"generation_config.json sets {key} to {value!r:.60}, which specjax cannot take as a default. "
                "Give the sampling parameters yourself instead."
            )
    defaults = {_OUR_NAMES[key]: value for key, value in given.items() if key in _OUR_NAMES}
    return defaults if samples else defaults | {"temperature": 0.0}
