"""The fields that both endpoints share, as keywords for `SamplingParams`."""

from typing import Any

from specjax.serve.errors import ApiError
from specjax.serve.openai.fields import Fields

GRAMMARS = ("json_schema", "regex", "choice")

# `SamplingParams` has these under the same names, and checks them itself.
_AS_THEY_ARE = (
    *("temperature", "top_k", "top_p", "min_p", "top_p_decay", "top_p_min", "top_p_reset_token_id"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
    *("bad_words", "min_tokens", "ignore_eos"),
    *("stop", "stop_token_ids", "stop_token_sequences", "include_stop_str_in_output"),
    *("prompt_logprobs", "logprobs_mode", "cache_salt", "speculate"),
)


def read_controls(fields: Fields) -> dict[str, Any]:
    controls = {name: fields.take(name) for name in _AS_THEY_ARE}
    controls |= {"seed": _seed(fields), "logit_bias": _logit_bias(fields), **_grammar(fields)}
    controls["allowed_token_ids"] = _allowed_token_ids(fields)
    return {name: value for name, value in controls.items() if value is not None}


def _seed(fields: Fields) -> int | None:
    """OpenAI's seeds are signed, and ours are not."""
    seed = fields.take("seed", int)
    return seed + 2**64 if seed is not None and -(2**63) <= seed < 0 else seed


def _allowed_token_ids(fields: Fields) -> list[Any] | None:
    """Each once, so that the list that every sample goes through is no longer than the vocabulary."""
    ids = fields.take("allowed_token_ids", list)
    return list(dict.fromkeys(ids)) if ids and set(map(type, ids)) == {int} else ids


def _logit_bias(fields: Fields) -> dict[int, Any] | None:
    biases = fields.take("logit_bias", dict, default={})
    try:
        return {int(token): bias for token, bias in biases.items()} or None
    except ValueError:
        raise fields.error("logit_bias", "must have token ids as its keys") from None


def _grammar(fields: Fields) -> dict[str, Any]:
    outputs = fields.inner("structured_outputs")
    given = [("json_schema", _response_format(fields.inner("response_format")))]
    given.append(("json_schema", {"type": "object"} if outputs.take("json_object", bool) else None))
    for source, prefix in ((outputs, ""), (fields, "guided_")):
        given.append(("json_schema", source.take(f"{prefix}json", dict, str)))
        given.append(("regex", source.take(f"{prefix}regex", str)))
        given.append(("choice", source.take(f"{prefix}choice", list)))
    outputs.finish()
    given = [(name, value) for name, value in given if value is not None]
    if len(given) > 1:
        raise ApiError("Give only one of response_format, structured_outputs and the guided_ fields.")
    return dict(given)


def _response_format(fields: Fields) -> dict[str, Any] | None:
    if not fields:
        return None
    kind = fields.one_of("type", "text", "json_object", "json_schema")
    schema = None if kind == "text" else {"type": "object"}
    if kind == "json_schema":
        described = fields.inner("json_schema")
        schema = described.need("schema", dict)
        described.finish(inert=("name", "description", "strict"))
    fields.finish()
    return schema
