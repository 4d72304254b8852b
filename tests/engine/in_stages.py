"""Pipeline parallelism. JAX fixes its devices at start, so test_parallel.py runs this file in a process of its own."""

import collections
import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjax import LLM, DrafterConfig, Llama, SamplingParams, SpecjaxError, load_model
from specjax.cache.none import NoCache
from specjax.cache.stages import Stages
from specjax.decode import DynamicTree
from specjax.decode.drafters.eagle import Eagle
from specjax.decode.state import Speculator
from specjax.engine.executor import programs
from specjax.engine.executor.dispatch import Flat, on_each_device
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.engine.setup.weights import cast
from specjax.model.draft.eagle import random_eagle
from specjax.model.parallel.mesh import make_mesh, replicate
from specjax.model.parallel.placement import Placement, plan_stages
from specjax.model.presets import preset_config
from specjax.model.quantize import quantize
from specjax.model.registry import abstract_model
from specjax.model.saving import save_model
from specjax.model.target import FINAL_STATE
from specjax.pytree import size_of
from tests.decode.cases import every_case
from tests.engine import test_media
from tests.engine.checks import assert_pool_is_whole, one_table
from tests.engine.on_eight_devices import GREEDY, PROMPT, REQUESTS, SHAPE, SMALL, everything, ids
from tests.engine.test_mtp import with_head
from tests.engine.test_tensor_dump import assert_computed, read
from tests.model.test_families import FOLDERS
from tests.tiny_loras import write_lora
from tests.tiny_models import blurred, tiny_model


def buffers(tree):
    """The distinct buffers that each device holds."""
    held = collections.defaultdict(dict)
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            held[shard.device][shard.data.unsafe_buffer_pointer()] = np.asarray(shard.data)
    return [list(held[device].values()) for device in sorted(held, key=lambda device: device.id)]


def contents(arrays):
    return sorted(np.asarray(array).tobytes() for array in arrays)


def outcomes(llm, prompt=PROMPT, requests=REQUESTS[:2]):
    results = llm.generate([prompt] * len(requests), requests)
    return [(result.token_ids, result.stats.accepted) for result in results]


def test_a_device_holds_only_its_stages_weights_adapters_and_pages(tmp_path):
    target = tiny_model(**SHAPE, num_layers=5)
    save_model(target, tmp_path / "model")
    options = SMALL | {"max_loras": 1}
    llm = LLM(tmp_path / "model", pipeline_parallel_size=3, **options)
    staged = llm._runner.speculator.target
    runs = staged.stages.runs(5)
    assert sorted(map(len, runs)) == [1, 2, 2]
    for run, held in zip(runs, buffers(staged.layers), strict=True):
        assert contents(held) == contents(jax.tree.leaves([target.layers[index] for index in run]))
    for held in buffers((staged.embedding, staged.head)):
        assert [array.shape for array in held] == [(101, 32)] * 2

    one = LLM(target, **options)
    assert ids(llm, [GREEDY]) == ids(one, [GREEDY])
    [whole] = one._runner.device.state.pools
    for run, [pool] in zip(runs, buffers(llm._runner.device.state.pools), strict=True):
        assert len(pool) == 2 and not pool[len(run) :].any()
        np.testing.assert_allclose(pool[: len(run), 1:], whole.data[run.start : run.stop, 1:], atol=1e-4)
    whole_adapters = size_of(one._runner._weights().adapters)
    assert [size_of(held) for held in buffers(llm._runner._weights().adapters)] == [whole_adapters * 2 // 5] * 3


def test_eagle_3_gets_its_taps_from_both_stages_of_two_devices():
    target, drafter = next(case for case in every_case() if case.name == "eagle-3").build()
    prompt = [token % 3 for token in PROMPT]
    staged = LLM(target, drafter, tensor_parallel_size=2, pipeline_parallel_size=2, **SMALL)
    [(found, accepted)] = outcomes(staged, prompt, REQUESTS[1:2])
    assert [(found, accepted)] == outcomes(LLM(target, drafter, tensor_parallel_size=2, **SMALL), prompt, REQUESTS[1:2])
    assert accepted

    text = programs.burst.lower(*staged._runner._burst_arguments((), 1, 0, 0)).compile().as_text()
    assert text.count(" collective-permute(") == 1
    copied = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"f32\[([\d,]+)\]\S* copy\(", text)]
    [pool] = staged._runner.device.state.pools
    assert copied and pool.data.size // 4 not in copied


@pytest.mark.parametrize("name", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in FOLDERS)])
def test_every_tap_and_the_logits_have_the_bits_of_the_same_mesh_without_stages(name):
    size, stages = (1, 2) if name else (2, 3)
    target = cast(load_model(FOLDERS[name]) if name else tiny_model(**SHAPE, num_layers=4), jnp.bfloat16)
    tokens = np.array([PROMPT])
    taps = (1, FINAL_STATE, *range(target.config.num_layers + 1))

    def run(flat):
        model = flat.unflattened()
        final, tapped, _ = model(tokens, np.arange(len(PROMPT))[None], NoCache(), taps)
        return tapped, model.logits(final)

    found = []
    for count in (1, stages):
        placed = Placement(make_mesh(size, count), plan_stages(target, count)).model(target)
        found.append(jax.jit(lambda flat: on_each_device(run, flat))(Flat.of(placed)))
    jax.tree.map(np.testing.assert_array_equal, *found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 3}, "can be at most 2: the model has 2 layers"),
        ({"pipeline_parallel_size": 0}, "pipeline_parallel_size must be an integer"),
        (
            {"pipeline_parallel_size": 2, "tensor_parallel_size": 8},
            "times pipeline_parallel_size is 16",
        ),
        ({"pipeline_parallel_size": 2, "enable_expert_parallel": True}, "needs a tensor_parallel_size above 1"),
    ],
)
def test_what_cannot_be_cut_is_refused(options, message):
    with pytest.raises(SpecjaxError, match=message):
        LLM(tiny_model(**SHAPE), **options)


def test_an_encoder_decoder_model_is_refused(golden):
    with pytest.raises(SpecjaxError, match="pipeline_parallel_size cannot go with an encoder-decoder"):
        LLM(golden / "seq2seq" / "t5", pipeline_parallel_size=2)


def test_layers_that_share_keys_and_values_stay_in_one_stage():
    model = abstract_model(preset_config("gemma-4-e2b"), np.float32)
    assert plan_stages(model, 2) == Stages((0, 13))
    assert plan_stages(model, 14) == Stages(tuple(range(14)))
    with pytest.raises(SpecjaxError, match="at most 14: the model has 35 layers, and those that share keys"):
        plan_stages(model, 15)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "count"), [(1, 3), (2, 2), (4, 2)])
def test_every_feature_gives_the_ids_of_the_same_mesh_without_stages(size, count, tmp_path):
    target = tiny_model(**SHAPE, num_layers=5, tie_embeddings=size == 2, qk_norm=size == 4)
    write_lora(tmp_path / "a", target, 0)
    options = SMALL | {"max_loras": 1, "max_prompt_vectors": 4, "tensor_parallel_size": size}
    if size == 1:
        options |= {"sliding_window": [9, None, None, 9, 9], "kv_cache_dtype": "int8", "max_num_seqs": 2}
    drafter = DrafterConfig(blurred(target, 0.03), depth=2, top_k=2, tensor_parallel_size=size)
    staged = LLM(target, drafter, pipeline_parallel_size=count, **options)
    assert everything(staged, target, tmp_path / "a") == everything(LLM(target, **options), target, tmp_path / "a")
    assert_pool_is_whole(staged)


@pytest.mark.slow
def test_a_batch_of_trees_in_stages_has_the_bits_of_plain_steps_without():
    target = tiny_model(**SHAPE, num_layers=3)
    options = SMALL | {"dtype": "bfloat16", "tensor_parallel_size": 4}
    drafter = DrafterConfig(blurred(target, 0.03), depth=3, top_k=2)
    requests = [dataclasses.replace(params, logprobs=2) for params in REQUESTS]
    plain = LLM(target, **options).generate([PROMPT] * 3, requests)
    staged = LLM(target, drafter, pipeline_parallel_size=2, **options | {"max_num_seqs": 3})
    assert [each.logprobs for each in staged.generate([PROMPT] * 3, requests)] == [each.logprobs for each in plain]


@pytest.mark.slow
@pytest.mark.parametrize("case", every_case(), ids=lambda case: case.name)
def test_every_drafter_drafts_as_without_stages(case):
    target, drafter = case.build()
    prompt = [token % 3 for token in PROMPT]
    one, staged = (LLM(target, drafter, pipeline_parallel_size=count, **SMALL) for count in (1, 2))
    assert outcomes(staged, prompt) == outcomes(one, prompt)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"quantization": "int8"}, None),
        ({"quantization": "int8", "budget": 16, "sinks": 4}, None),
        ({"budget": 36, "selection": "snapkv"}, None),
        ({"budget": 16}, [None, 20, 20]),
    ],
)
def test_the_target_drafts_for_itself_in_stages(settings, windows):
    target = tiny_model(**SHAPE, num_layers=3)
    drafter = DrafterConfig("self", depth=2, **settings)
    options = SMALL | {"sliding_window": windows, "max_model_len": 90}
    one, staged = (LLM(target, drafter, pipeline_parallel_size=count, **options) for count in (1, 2))
    found = outcomes(staged, PROMPT * 2)
    assert found == outcomes(one, PROMPT * 2) and all(accepted for _, accepted in found)
    if "quantization" in settings:
        whole = one._runner.speculator.drafter.model.layers
        assert sum(map(size_of, buffers(staged._runner.speculator.drafter.model.layers))) == size_of(whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLDERS)
def test_a_family_gives_the_ids_of_one_device(name):
    model = load_model(FOLDERS[name], "float32")
    drafter = DrafterConfig("suffix", depth=2, min_match=1)
    prompt = [token % 3 for token in PROMPT]
    one, staged = (LLM(model, drafter, pipeline_parallel_size=count, **SMALL) for count in (1, 2))
    assert outcomes(staged, prompt) == outcomes(one, prompt)


@pytest.mark.slow
def test_an_mtp_head_drafts_for_recurrent_layers_in_stages(tmp_path):
    folder = with_head("qwen3_5_text", tmp_path)
    requests = [SamplingParams(seed=1, temperature=5, max_tokens=24)]
    one, staged = (
        LLM(folder, "mtp", tensor_parallel_size=count, pipeline_parallel_size=count, **SMALL) for count in (1, 2)
    )
    [(found, accepted)] = outcomes(staged, PROMPT, requests)
    assert [(found, accepted)] == outcomes(one, PROMPT, requests) and accepted


@pytest.mark.slow
def test_whole_experts_in_stages_give_the_ids_of_one_device():
    options = SMALL | {"dtype": "float32"}
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True}
    assert ids(LLM(FOLDERS["gpt_oss"], **sizes, **options), [GREEDY]) == ids(
        LLM(FOLDERS["gpt_oss"], **options), [GREEDY]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", test_media.FOLDERS)
def test_media_reach_the_layers_of_every_stage(name):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=1)
    engines = (LLM(test_media.FOLDERS[name], pipeline_parallel_size=count, **test_media.SMALL) for count in (1, 2))
    one, staged = (llm.chat(test_media.golden_chat(name), params) for llm in engines)
    assert staged.token_ids == one.token_ids
    np.testing.assert_allclose(*([each.logprob for each in result.logprobs] for result in (one, staged)), atol=1e-4)


@pytest.mark.slow
def test_each_stage_dumps_every_layer(tmp_path):
    target = tiny_model(num_layers=3)
    ids(LLM(target, pipeline_parallel_size=2, dump_tensors=tmp_path / "dump", **SMALL), [GREEDY])
    jax.effects_barrier()
    for rank in ("rank-0-0", "rank-1-0"):
        assert_computed(target, PROMPT, read(tmp_path / "dump" / "000002-round" / rank), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "count", "scheme", "expected"), [(4, 2, None, 20e9), (1, 4, "int4", 14.6e9)])
def test_llama_70b_compiles_in_stages(size, count, scheme, expected):
    """In a CPU's groups of 32, int4 takes 5 bits a weight."""
    mesh = make_mesh(size, count)
    config = preset_config("llama-3.1-70b")
    target = nnx.eval_shape(lambda: Llama(config, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    drafter = Eagle(DynamicTree(8, 10, 32), jax.eval_shape(lambda: random_eagle(config, jnp.bfloat16)))
    target = Placement(mesh, plan_stages(target, count)).model(quantize(target, scheme) if scheme else target)
    row = RequestEncoder(8192, config.vocab_size, 1).blank()
    capacity = one_table(target, 8192, 1, 129)
    capacity = dataclasses.replace(capacity, layout=capacity.layout.in_stages(target.stages))

    def traced(backend):
        flat = Flat.of(replicate(mesh, Speculator(target, drafter, backend)))
        state, _, fsm_table = programs.create.eval_shape(flat, row, capacity, 8)
        return programs.burst.trace(flat, state, fsm_table, np.zeros(4, np.float32), False)

    assert "mosaic_gpu" in traced("mosaic").lower(lowering_platforms=("cuda",)).as_text()
    held = traced("xla").lower().compile().memory_analysis().argument_size_in_bytes
    print(f"{count} stages of {size}, {scheme}: {held / 1e9:.2f} GB of weights and pools on each device")
    assert held == pytest.approx(expected, rel=0.1)
