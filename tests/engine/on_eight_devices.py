"""Tensor parallelism. JAX fixes its devices at start, so test_parallel.py runs this file in a process of its own."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjax import (
    LLM,
    BeamSearchParams,
    DrafterConfig,
    Llama,
    SamplingParams,
    SpecjaxError,
    check_model,
    decode,
    token_logprobs,
)
from specjax.decode import DynamicTree
from specjax.decode.drafters.eagle import Eagle
from specjax.decode.drafting.drafter import Plain
from specjax.decode.state import Speculator
from specjax.engine.executor import programs
from specjax.engine.executor.dispatch import Flat, on_each_device
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.engine.setup import drafter_placement
from specjax.model.draft.eagle import random_eagle
from specjax.model.draft.medusa import random_medusa
from specjax.model.parallel.mesh import is_stacked, make_mesh, replicate
from specjax.model.parallel.sharding import shard
from specjax.model.presets import preset_config
from specjax.model.quantize import quantize
from specjax.model.saving import save_model
from specjax.pytree import Struct
from tests.decode.cases import every_case
from tests.decode.reference import logits_of
from tests.engine.checks import assert_pool_is_whole, no_compiling, one_table
from tests.engine.test_mtp import with_head
from tests.model.test_families import FOLDERS
from tests.tiny_loras import write_lora
from tests.tiny_models import blurred, tiny_model

SHAPE = {"vocab_size": 301, "num_heads": 8, "head_dim": 4, "intermediate_size": 64, "max_positions": 128}
SMALL = {"max_num_seqs": 1, "adaptive": False, "max_model_len": 60, "kv_cache_tokens": 256}
PROMPT, GREEDY = list(range(3, 28)), SamplingParams(temperature=0, max_tokens=24)
REQUESTS = [
    GREEDY,
    SamplingParams(seed=1, max_tokens=24),
    SamplingParams(seed=2, max_tokens=24, top_p=0.8, repetition_penalty=1.3, logprobs=2, prompt_logprobs=1),
]
_COLLECTIVE = re.compile(r"= (\(.*?\)|\S+) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\(")


def ids(llm, requests=REQUESTS):
    return [result.token_ids for result in llm.generate([PROMPT] * len(requests), requests)]


def everything(llm, target, lora):
    """The ids of beams, prompt vectors, an adapter and new weights."""
    llm.load_lora("a", lora)
    beams = llm.beam_search([PROMPT], BeamSearchParams(beam_width=2, max_tokens=5))
    [given] = llm.generate([[1, np.ones((3, 32))]], GREEDY)
    found = ids(llm, [*REQUESTS, dataclasses.replace(GREEDY, lora="a")])
    llm.update_weights(blurred(target))
    with no_compiling():
        return found, given.token_ids, [beam.token_ids for beam in beams[0]], ids(llm)


def collectives(llm):
    """Each one in the compiled greedy round: its kind, the sizes of its results, and where in the code it is."""
    text = programs.burst.lower(*llm._runner._burst_arguments((), 1, 0, 0)).compile().as_text()
    found = []
    for line in text.splitlines():
        if match := _COLLECTIVE.search(line):
            sizes = [
                np.prod([int(n) for n in shape.split(",") if n]) for shape in re.findall(r"\[([\d,]*)\]", match[1])
            ]
            found.append((match[2], sizes, re.search(r'op_name="(.*?)"', line)[1]))
    controlled = [each for each in found if "accept/cond/branch_1" in each[2]]
    return [each for each in found if each not in controlled], controlled


def test_four_devices_load_a_checkpoint_and_agree_with_a_dense_pass_in_two_sums_a_layer(tmp_path):
    target = tiny_model(**SHAPE, qkv_bias=True, out_bias=True, mlp_bias=True)
    save_model(target, tmp_path / "model")
    llm = LLM(tmp_path / "model", "ngram", tensor_parallel_size=4, **SMALL)
    [found] = ids(llm, [GREEDY])
    assert found == logits_of(target, np.array([PROMPT + found]))[0, len(PROMPT) - 1 : -1].argmax(axis=-1).tolist()
    down = llm._runner.speculator.target.layers[0].mlp.down.weight[...]
    assert [shard.data.shape for shard in down.addressable_shards] == [(32, 16)] * 4

    greedy, controlled = collectives(llm)
    nodes = llm._runner.speculator.drafter.size
    assert [sizes for kind, sizes, _ in greedy if kind == "all-reduce"] == [[nodes * 32]] * (2 * 2 + 1)  # and a lookup
    assert {kind for kind, _, _ in greedy} == {"all-reduce", "all-gather"}
    assert max(max(sizes) for kind, sizes, _ in greedy if kind == "all-gather") == nodes * 4
    assert max(max(sizes) for _, sizes, _ in controlled) >= nodes * 301  # so a gather of logits would have been seen


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "gemma3_text" else pytest.mark.slow) for name in FOLDERS]
)
def test_a_family_passes_check_model_on_a_mesh(name):
    assert "two devices" in check_model(FOLDERS[name]).errors


@pytest.mark.slow
def test_a_prompt_that_attends_both_ways_passes_check_model_on_a_mesh():
    assert "two devices" in check_model(FOLDERS["chatglm"].parents[1] / "chatglm-6b").errors


def test_state_of_a_new_kind_must_say_how_devices_share_it():
    class Recurrent(Struct):
        state: jax.Array

    flat = Flat.of(Speculator(shard(make_mesh(2), tiny_model()), Plain(), "xla"))
    with pytest.raises(TypeError, match="how devices share a Recurrent"):
        on_each_device(lambda _, part: part, flat, Recurrent(jnp.zeros(2)))


@pytest.mark.parametrize("way", ["explicit", "shard_map"])
def test_rows_that_are_split_over_devices_generate_and_train_as_on_one(way):
    model = tiny_model(num_layers=1)
    prompts, lengths = decode.pad_prompts([[1, 2, 1], [4], [5, 6, 7], [8, 9]])

    def roll_out(model, prompts, lengths, seeds):
        sampling = decode.Sampling.create(len(prompts), temperature=0.8, seed=seeds)
        out = decode.generate(model, prompts, lengths, max_tokens=6, drafter=decode.NGram(), sampling=sampling)
        return out.tokens, token_logprobs(model, out.tokens)

    def with_gradient(function):
        def total(model, *rows):
            tokens, logprobs = function(model, *rows)
            return logprobs.sum(), tokens

        return jax.jit(jax.grad(total, has_aux=True))

    rows = prompts, lengths, np.arange(4)
    expected = jax.device_get(with_gradient(roll_out)(model, *rows))
    data = jax.P("data")
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        split = jax.shard_map(roll_out, in_specs=(jax.P(), data, data, data), out_specs=data)
        placed = jax.device_put(model, jax.P()), *jax.device_put(rows, data)
        found = with_gradient(roll_out if way == "explicit" else split)(*placed)
        assert found[1].sharding.spec[0] == "data"
        if way == "explicit":  # and each device's pools can be used again
            first = decode.jit_generate(*placed[:3], max_tokens=2)
            again = decode.jit_generate(*placed[:3], max_tokens=2, pools=first.pools)
            assert again.tokens.tolist() == first.tokens.tolist()
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
def test_on_four_devices_a_tree_in_a_batch_has_the_bits_of_plain_steps_alone():
    target = tiny_model(**SHAPE)
    options = SMALL | {"dtype": "bfloat16", "tensor_parallel_size": 4}
    drafter = DrafterConfig(blurred(target, 0.03), depth=3, top_k=2)
    requests = [dataclasses.replace(params, logprobs=2) for params in REQUESTS]
    alone = LLM(target, **options).generate([PROMPT] * 3, requests)
    together = LLM(target, drafter, **options | {"max_num_seqs": 3}).generate([PROMPT] * 3, requests)
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]
    whole = np.array([PROMPT + alone[0].token_ids])
    dense = token_logprobs(target, whole)[0, len(PROMPT) - 1 :]
    np.testing.assert_allclose([each.logprob for each in alone[0].logprobs], dense, atol=0.25)


def test_a_size_that_does_not_divide_the_model_is_refused():
    with pytest.raises(SpecjaxError, match="among 3 devices; tensor_parallel_size can be 1, 2, 4, 8"):
        LLM(tiny_model(**SHAPE), tensor_parallel_size=3)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4, 8])
def test_ids_equal_those_of_one_device(size, tmp_path):
    target = tiny_model(**SHAPE, tie_embeddings=size == 4, qk_norm=size == 8)
    write_lora(tmp_path / "a", target, 0)
    options, drafter = SMALL | {"max_loras": 1, "max_prompt_vectors": 4}, DrafterConfig(blurred(target, 0.03), depth=2)
    one, many = LLM(target, **options), LLM(target, drafter, tensor_parallel_size=size, **options)
    assert everything(many, target, tmp_path / "a") == everything(one, target, tmp_path / "a")
    assert_pool_is_whole(many)


@pytest.mark.slow
@pytest.mark.parametrize("case", every_case(), ids=lambda case: case.name)
def test_every_drafter_drafts_as_on_one_device_and_gathers_no_logits(case):
    target, drafter = case.build()
    prompts = [[token % 3 for token in PROMPT]] * 2
    one, many = (LLM(target, drafter, tensor_parallel_size=size, **SMALL) for size in (1, 2))
    for alone, split in zip(one.generate(prompts, REQUESTS[:2]), many.generate(prompts, REQUESTS[:2]), strict=True):
        assert (split.token_ids, split.stats.accepted) == (alone.token_ids, alone.stats.accepted)
    gathered = [
        where for kind, sizes, where in collectives(many)[0] if kind == "all-gather" and "gather_logits" in where
    ]
    assert not gathered


def shards_of_a_drafter(llm):
    """How many of its matrices are split, and the key heads that a device has in its pool."""
    drafter = llm._runner.speculator.drafter
    pool = jax.eval_shape(lambda: drafter.create_pool(llm._runner.speculator.target, 1, 1))
    return sum(map(is_stacked, jax.tree.leaves(drafter))), pool.data.shape[3]


_SPLITTABLE = ("draft-model-dynamic-tree", "eagle-1-window", "eagle-3", "p-eagle", "dspark", "dflash2", "combined")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [case for case in every_case() if case.name in _SPLITTABLE], ids=lambda case: case.name
)
def test_a_large_drafter_is_split_and_drafts_as_on_one_device(case, monkeypatch):
    monkeypatch.setattr(drafter_placement, "_LARGE_LAYER_BYTES", 1000)
    target, drafter = case.build()
    prompts = [[token % 3 for token in PROMPT]] * 2
    one, many = (LLM(target, drafter, tensor_parallel_size=size, **SMALL) for size in (1, 2))
    assert shards_of_a_drafter(many)[0] and 2 * shards_of_a_drafter(many)[1] == shards_of_a_drafter(one)[1]
    for alone, split in zip(one.generate(prompts, REQUESTS[:2]), many.generate(prompts, REQUESTS[:2]), strict=True):
        assert (split.token_ids, split.stats.accepted) == (alone.token_ids, alone.stats.accepted)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"quantization": "int8", "budget": 64, "sinks": 4}])
def test_a_split_drafter_with_fewer_key_heads_than_devices_takes_new_weights(settings):
    target = tiny_model(**SHAPE)
    drafter = DrafterConfig(tiny_model(1, **SHAPE), depth=2, tensor_parallel_size=4, **settings)
    llm = LLM(target, drafter, tensor_parallel_size=4, **SMALL)
    [before] = llm.generate([PROMPT], GREEDY)
    llm.update_weights(drafter=target)
    with no_compiling():
        [after] = llm.generate([PROMPT], GREEDY)
    assert after.token_ids == before.token_ids and after.stats.rounds <= 10 < before.stats.rounds


@pytest.mark.slow
def test_a_split_mtp_head_drafts_as_on_one_device(tmp_path):
    folder = with_head("qwen3_5_text", tmp_path)
    [one], [many] = (
        LLM(folder, DrafterConfig("mtp", tensor_parallel_size=size), tensor_parallel_size=size, **SMALL).generate(
            [PROMPT], SamplingParams(seed=1, temperature=5, max_tokens=24)
        )
        for size in (1, 2)
    )
    assert (one.token_ids, one.stats) == (many.token_ids, many.stats) and one.stats.accepted


def test_a_small_drafter_is_whole_unless_it_is_told_and_one_that_cannot_be_split_is_refused():
    target = tiny_model(**SHAPE)

    def engine(source=target, **settings):
        return LLM(target, DrafterConfig(source, **settings), tensor_parallel_size=2, **SMALL)

    assert shards_of_a_drafter(engine()) == (0, 2) and shards_of_a_drafter(engine(tensor_parallel_size=2)) == (10, 1)
    for source, size, message in [
        (target, 4, "must be 1 or the target's, 2"),
        (tiny_model(**SHAPE | {"intermediate_size": 63}), 2, "do not divide"),
        (random_medusa(target.config, "float32"), 2, "only a language model"),
        ("ngram", 2, "no use for tensor_parallel_size"),
    ]:
        with pytest.raises(SpecjaxError, match=message):
            engine(source, tensor_parallel_size=size)


@pytest.mark.slow
def test_a_round_gathers_logits_only_for_its_cut_offs():
    target, requests = tiny_model(**SHAPE), [GREEDY, SamplingParams(seed=2, max_tokens=24, top_p=0.6, top_k=9)]
    many = LLM(target, "ngram", tensor_parallel_size=2, **SMALL)
    assert ids(many, requests) == ids(LLM(target, **SMALL), requests)
    always, for_cut_offs = ([where for *_, where in part if "gather_logits" in where] for part in collectives(many))
    assert for_cut_offs and not always


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "acceptance"), [("int8", "shared-noise"), ("int4", "rejection")])
def test_quantized_weights_and_pages_and_a_quantized_copy_as_drafter(scheme, acceptance):
    options = SMALL | {"quantization": scheme, "kv_cache_dtype": "int8"}
    target, drafter = tiny_model(**SHAPE), DrafterConfig("self", quantization="int4", depth=2)
    many = LLM(target, drafter, acceptance=acceptance, tensor_parallel_size=4, **options)
    [result] = many.generate([PROMPT], GREEDY)
    assert [result.token_ids] == ids(LLM(target, **options), [GREEDY]) and result.stats.accepted > 5


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ct-mxfp4", "ct-nvfp4", "ct-int4-float32", "ct-int8-asymmetric"])
def test_a_published_checkpoint_in_a_scheme_with_no_kernel(case, golden):
    options = SMALL | {"dtype": "float32"}
    folder = golden / "quantized" / case
    assert ids(LLM(folder, tensor_parallel_size=2, **options), [GREEDY]) == ids(LLM(folder, **options), [GREEDY])


def dense_logits(llm, tokens):
    def run(flat):
        return logits_of(flat.whole().target, tokens)

    return jax.jit(lambda flat: on_each_device(run, flat))(llm._runner._weights())


@pytest.mark.parametrize("case", ["gptq-act-order", pytest.param("ct-act-order", marks=pytest.mark.slow)])
def test_a_checkpoint_in_act_order_is_split_with_its_groups_whole(case, golden):
    folder = golden / "quantized" / case
    one, many = (LLM(folder, tensor_parallel_size=count, dtype="float32", **SMALL) for count in (1, 2))
    tokens = np.array([PROMPT])
    np.testing.assert_allclose(dense_logits(many, tokens), dense_logits(one, tokens), atol=1e-4)
    whole, split = (llm._runner.speculator.target.layers[0].mlp.down for llm in (one, many))
    assert split.order.addressable_shards[1].data.tolist() == np.split(whole.order[...], 2)[1].tolist()


KEPT = [*range(0, 40, 3), 77, 150, 300]  # as in a real map, most lie in the first device's share of the vocabulary


@pytest.mark.parametrize("tied", [False, True])
def test_each_device_has_an_equal_share_of_a_token_map(tied, tmp_path):
    target = tiny_model(**SHAPE, num_layers=1, tie_embeddings=tied)
    save_model(target, tmp_path / "model")
    many = LLM(tmp_path / "model", token_map=KEPT, tensor_parallel_size=4, **SMALL)
    head = many._runner.speculator.target.head.weight[...]
    assert [shard.data.shape for shard in head.addressable_shards] == [(5, 32)] * 4
    tokens = np.array([PROMPT])
    expected = np.where(np.isin(np.arange(301), KEPT), logits_of(target, tokens), -np.inf)
    np.testing.assert_allclose(dense_logits(many, tokens), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_a_token_map_gives_the_ids_of_one_device_also_after_new_weights(stages):
    target = tiny_model(**SHAPE)
    drafter = DrafterConfig("self", quantization="int8", depth=2)

    def before_and_after(llm):
        before = ids(llm)
        llm.update_weights(blurred(target, 0.5))
        with no_compiling():
            return before + ids(llm)

    many = LLM(target, drafter, token_map=KEPT, tensor_parallel_size=2, pipeline_parallel_size=stages, **SMALL)
    found = before_and_after(many)
    assert found == before_and_after(LLM(target, token_map=KEPT, **SMALL))
    assert {token for each in found for token in each} <= {*KEPT} and found[0] != found[3]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [None, "int4"])
def test_llama_70b_compiles_for_eight_devices(scheme):
    mesh, config = make_mesh(8), preset_config("llama-3.1-70b")
    target = nnx.eval_shape(lambda: Llama(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    drafter = Eagle(DynamicTree(8, 10, 32), jax.eval_shape(lambda: random_eagle(config, jnp.bfloat16)))
    target = shard(mesh, quantize(target, scheme) if scheme else target)
    row, capacity = RequestEncoder(8192, config.vocab_size, 1).blank(), one_table(target, 8192, 1, 129)

    def traced(backend):
        flat = Flat.of(replicate(mesh, Speculator(target, drafter, backend)))
        state, _, fsm_table = programs.create.eval_shape(flat, row, capacity, 8)
        return programs.burst.trace(flat, state, fsm_table, np.zeros(4, np.float32), False)

    assert "mosaic_gpu" in traced("mosaic").lower(lowering_platforms=("cuda",)).as_text()
    held = traced("xla").lower().compile().memory_analysis().argument_size_in_bytes
    print(f"{scheme}: {held / 1e9:.2f} GB of weights and pools on each device")
    assert held == pytest.approx(8e9 if scheme else 20e9, rel=0.1)
