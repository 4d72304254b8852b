"""A checkpoint's generation_config.json as default sampling parameters."""

import logging
from collections.abc import Mapping
from typing import Any

from specjax.engine.params.sampling import SamplingParams
from specjax.errors import ConfigError, RequestError, brief

_log = logging.getLogger("specjax")

_OUR_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "bad_words_ids": "bad_words",
    "stop_strings": "stop",
}
_TRANSLATED = ("do_sample", "suppress_tokens", "sequence_bias")

# Settings of transformers' that change tokens and that we lack, with the values at which each does nothing.
_LACKED: dict[str, tuple[Any, ...]] = {
    "min_length": (0, 1),  # it counts the prompt
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "token_healing": (False,),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "begin_suppress_tokens": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "forced_decoder_ids": (),
    "force_words_ids": (),
    "constraints": (),
    "exponential_decay_length_penalty": (),
    "dola_layers": (),
    "watermarking_config": (),
}
_ONLY_WHEN_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")

# So usual, and so plainly not about sampling, that they are not worth a word.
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
    """Keyword arguments for `SamplingParams`. What the file leaves out keeps our default.

    Each call logs the keys that it passes over, so keep the result.
    """
    given = {key: value for key, value in config.items() if value not in (None, []) and not key.startswith("_")}
    samples = given.get("do_sample", True)
    if not isinstance(samples, bool):
        raise ConfigError(f"do_sample in generation_config.json must be true or false, not {samples!r:.60}")
    lacked = [key for key, value in given.items() if key in _LACKED and value not in _LACKED[key]]
    for key in lacked:
        if samples or key not in _ONLY_WHEN_SAMPLING:
            raise _refusal(f"it sets {key} to {given[key]!r:.60}, which changes the text, and which specjax lacks")

    defaults = {_OUR_NAMES[key]: value for key, value in given.items() if key in _OUR_NAMES}
    if not samples:
        defaults["temperature"] = 0.0
    try:
        if "suppress_tokens" in given:
            defaults["bad_words"] = [*defaults.get("bad_words", ()), *([token] for token in given["suppress_tokens"])]
        if "sequence_bias" in given:
            defaults["logit_bias"] = _logit_bias(given["sequence_bias"])
        SamplingParams().with_defaults(defaults)
    except TypeError:
        raise _refusal("suppress_tokens, bad_words_ids and sequence_bias must be lists that hold token ids") from None
    except RequestError as error:
        raise _refusal(str(error)) from None

    known = {*_OUR_NAMES, *_TRANSLATED, *_LACKED, *_INERT}
    if unused := [key for key in given if key not in known] + lacked:
        _log.warning("Passing over %s in generation_config.json.", brief(", ".join(map(repr, unused)), 400))
    return defaults


def _logit_bias(pairs: Any) -> dict[int, float]:
    is_list = isinstance(pairs, list)
    if not (is_list and all(isinstance(pair, list) and len(pair) == 2 and len(pair[0]) == 1 for pair in pairs)):
        raise _refusal(f"specjax takes a sequence_bias only for single tokens, not {pairs!r:.60}")
    return {tokens[0]: bias for tokens, bias in pairs}


def _refusal(cause: str) -> ConfigError:
    return ConfigError(
        f"Cannot take defaults from generation_config.json: {cause}. Change the file, or do without its defaults."
    )
