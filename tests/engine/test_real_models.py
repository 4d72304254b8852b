"""SmolLM2 against the ids that transformers gave; scripts/golden/smollm2_ids.py writes them."""

import functools
import json
from pathlib import Path

import jax
import jsonschema
import pytest

from specjax import LLM, DrafterConfig, SamplingParams, load_model

pytestmark = pytest.mark.hub

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "smollm2_greedy.json").read_text())
GREEDY = SamplingParams(temperature=0, max_tokens=GOLDEN["max_new_tokens"])
DRAFTERS = {"plain": None, "ngram": "ngram", "chain": {"depth": 4}, "tree": {"depth": 3, "top_k": 2}}

weights = functools.cache(lambda name: load_model(name, "float32"))


@pytest.fixture(autouse=True, scope="module")
def optimised_code():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
    weights.cache_clear()


def records(model):
    return [record for record in GOLDEN["records"] if record["model"] == model]


def test_text_in_text_out_from_a_hub_id():
    llm = LLM(SMALL, "ngram", dtype="float32", adaptive=False, max_model_len=256, max_num_seqs=1)
    chosen = [record for record in records(SMALL) if len(record["prompt_token_ids"]) <= 64]
    for record in (next(r for r in chosen if r["chat"]), next(r for r in chosen if not r["chat"])):
        if record["chat"]:
            result = llm.chat([{"role": "user", "content": record["prompt"]}], GREEDY)
        else:
            [result] = llm.generate(record["prompt"], GREEDY)
        assert result.prompt_token_ids == record["prompt_token_ids"]
        assert result.token_ids == record["token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("model", [SMALL, LARGE])
def test_greedy_ids_equal_transformers_alone_and_in_a_batch(model, drafter):
    spec = DRAFTERS[drafter]
    spec = DrafterConfig(weights(SMALL), **spec) if isinstance(spec, dict) else spec
    llm = LLM(weights(model), spec, adaptive=False, max_model_len=320, max_num_seqs=4)
    prompts, expected = ([record[key] for record in records(model)] for key in ("prompt_token_ids", "token_ids"))
    assert len(prompts) == 20

    assert [result.token_ids for result in llm.generate(prompts, GREEDY)] == expected
    alone = [llm.generate([prompt], GREEDY)[0] for prompt in prompts]
    assert [result.token_ids for result in alone] == expected
    assert (sum(result.stats.accepted for result in alone) > 100) == (drafter != "plain")


@pytest.mark.slow
def test_greedy_ids_under_controls_equal_transformers():
    golden = json.loads((Path(__file__).parents[1] / "golden" / "controls" / "smollm2.json").read_text())
    records, names = golden["records"], {"bad_words_ids": "bad_words"}
    params = [
        SamplingParams(
            temperature=0, max_tokens=golden["max_new_tokens"], **{names.get(r["control"], r["control"]): r["value"]}
        )
        for r in records
    ]
    results = small_engine().generate([record["prompt_token_ids"] for record in records], params)
    assert [result.token_ids for result in results] == [record["token_ids"] for record in records]


@functools.cache
def small_engine():
    return LLM(SMALL, "ngram", dtype="float32", adaptive=False, max_model_len=256, max_num_seqs=4)


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT, YEAR = {"type": "string", "maxLength": 30}, {"type": "integer", "minimum": 1000, "maximum": 2100}
SCHEMAS = {
    "a person's name and age": _object(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "a book's title, author and year": _object(title=TEXT, author=TEXT, year=YEAR),
    "three fruits": {"type": "array", "items": TEXT, "minItems": 3, "maxItems": 3},
    "a review's sentiment and score": _object(sentiment={"enum": ["positive", "negative"]}, score={"type": "number"}),
    "a meeting's date and whether it is online": _object(
        date={"type": "string", "format": "date"}, online={"type": "boolean"}
    ),
    "a city and its location": _object(
        city=TEXT, location=_object(latitude={"type": "number"}, longitude={"type": "number"})
    ),
    "a user's email and nickname": _object(
        email={"type": "string", "format": "email"}, nickname={"type": ["string", "null"]}
    ),
    "a product's code and tags": _object(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, tags={"type": "array", "items": TEXT, "maxItems": 3}
    ),
    "two pets": {
        "$defs": {"pet": _object(kind={"enum": ["cat", "dog"]}, name=TEXT)},
        "type": "array",
        "items": {"$ref": "#/$defs/pet"},
        "maxItems": 2,
    },
    "today's weather": {"type": "object"},
}


@pytest.mark.slow
def test_sampled_outputs_fit_their_schemas():
    llm = small_engine()
    prompts = [llm.apply_chat_template([{"role": "user", "content": f"Give {what} as JSON."}]) for what in SCHEMAS]
    settings = {"seed": 0, "temperature": 0.7, "max_tokens": 64}
    results = llm.generate(
        prompts, [SamplingParams(n=10, json_schema=schema, **settings) for schema in SCHEMAS.values()]
    )
    schemas = [schema for schema in SCHEMAS.values() for _ in range(10)]
    ended = [
        (result, schema) for result, schema in zip(results, schemas, strict=True) if result.finish_reason == "stop"
    ]
    for result, schema in ended:
        jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())
    assert len(ended) > 70

    for name, each in (("with", results), ("without", llm.generate(prompts, SamplingParams(n=2, **settings)))):
        tokens, rounds = sum(len(result.token_ids) for result in each), sum(result.stats.rounds for result in each)
        print(f"{name} the grammar: {tokens / rounds:.2f} tokens a round over {tokens}; {len(ended)} ended")
