"""Bodies are read, and refused, before any model sees them."""

import dataclasses

import numpy as np
import pytest

from specjax import RequestError, SamplingParams
from specjax.serve.errors import ApiError
from specjax.serve.json_object import parse_json
from specjax.serve.openai.protocol import ChatRequest, CompletionRequest, LoadLoraRequest


def controls(**fields):
    return CompletionRequest.read({"prompt": "hi", **fields}).controls()


def test_allowed_ids_count_once_however_often_they_are_listed():
    assert controls(allowed_token_ids=[5, 3] * 1000) == {"allowed_token_ids": [5, 3]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-be"])
def test_a_body_is_read_alike_in_any_encoding(encoding):
    assert parse_json('{"prompt": "é🙂"}'.encode(encoding)) == {"prompt": "é🙂"}
    with pytest.raises(ApiError, match="surrogate"):
        parse_json(r'{"prompt": "\ud800"}'.encode(encoding))


def test_a_sampling_field_is_passed_on_unless_it_is_only_for_python():
    refused = set()
    for name in {field.name for field in dataclasses.fields(SamplingParams)} - CompletionRequest.model_fields.keys():
        try:
            assert controls(**{name: "given"}) == {name: "given"}
        except ApiError:
            refused.add(name)
    logits = {"return_prompt_logits", "return_generation_logits"}
    assert refused == {"lora", "json_schema", "regex", "choice", "grammar", "structural_tag", "processor_args", *logits}


@pytest.mark.parametrize(
    ("kind", "body", "param", "problem"),
    [
        (CompletionRequest, {"messages": [], "prompt": None}, "prompt", "is required"),
        (CompletionRequest, {"prompt": 1}, "prompt", "must be a string or a list, not 1"),
        (CompletionRequest, {"prompt": "", "n": True}, "n", "must be an integer, not true"),
        (CompletionRequest, {"prompt": "", "suffix": "."}, "suffix", 'is supported only as ""'),
        (ChatRequest, {"messages": {}}, "messages", "must be a list, not an object"),
        (ChatRequest, {"messages": [], "stream_options": 1}, "stream_options", "must be a JSON object"),
        (ChatRequest, {"stream_options": {"x": 1}}, "stream_options.x", "is not supported by this server"),
        (ChatRequest, {"messages": [], "logit_bias": {"a": 1}}, "logit_bias", "must have token ids as its keys"),
        (LoadLoraRequest, {"lora_name": "a"}, "lora_path", "is required"),
    ],
)
def test_a_refusal_names_the_field(kind, body, param, problem):
    with pytest.raises(ApiError) as refusal:
        kind.read(body)
    assert (refusal.value.param, str(refusal.value)) == (param, f"{param} {problem}.")


def test_sampling_values_are_kept_as_given():
    given = {"top_k": np.int64(3), "top_p": np.float32(0.5), "temperature": 1, "stop_token_ids": (1, 2)}
    params = SamplingParams(**given)
    assert all(getattr(params, name) is value for name, value in given.items())


@pytest.mark.parametrize(("name", "read"), [("stop_token_ids", 0), ("stop", 0), ("allowed_token_ids", 1)])
def test_a_list_is_read_no_further_than_its_first_fault(name, read):
    seen = []

    class Watched(tuple):
        def __iter__(self):
            for item in super().__iter__():
                seen.append(item)
                yield item

    with pytest.raises(RequestError, match=f"{name} must be"):
        SamplingParams(**{name: Watched([-1] * 1000)})
    assert len(seen) <= read
