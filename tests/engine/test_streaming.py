"""Weights that stay on the host. On a CPU both memories are one, but JAX keeps their kinds apart as on a GPU."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax import LLM, ConfigError, DrafterError, SamplingParams, save_model
from specjax.cache.none import NoCache
from specjax.engine.setup import streamed_weights
from specjax.model.layers.linear import linears
from specjax.model.loading import memory
from specjax.model.streaming import Budget, is_on_host, streamed_bytes
from tests.engine.checks import no_compiling
from tests.gpu.test_drafters import SHAPE
from tests.model.test_families import FOLDERS
from tests.tiny_loras import write_lora
from tests.tiny_models import blurred, tiny_model

GB = 10**9
PARAMS = SamplingParams(seed=3, max_tokens=12, logprobs=2, ignore_eos=True)
SIZES = {"max_num_seqs": 1, "max_model_len": 64, "adaptive": False, "dtype": "bfloat16"}
PROMPT = [1, 2, 3, 4] * 4


def layers_on_host(llm):
    target = llm._runner.speculator.target
    return sorted({int(path.split(".")[1]) for path, linear in linears(target) if streamed_bytes(linear)})


def logprobs(llm, params=PARAMS):
    return llm.generate([PROMPT], params)[0].logprobs


def test_a_checkpoints_streamed_layers_give_the_same_bits(tmp_path, caplog):
    folder = save_model(tiny_model(num_layers=4), tmp_path / "model")
    llm = LLM(folder, "suffix", gpu_weights_percent=0.5, quantization="int8", **SIZES)
    assert layers_on_host(llm) == [1, 2, 3]
    assert "fetches 3 of 4 layers" in caplog.text
    llm.warm_up()
    with no_compiling():
        found = logprobs(llm)
    assert found == logprobs(LLM(folder, quantization="int8", **SIZES))


@pytest.mark.gpu
def test_through_the_kernels_and_over_the_bus(tmp_path):
    folder = save_model(tiny_model(**SHAPE | {"num_layers": 4}), tmp_path / "model")
    llm = LLM(folder, "suffix", gpu_weights_percent=0.5, backend="mosaic", **SIZES)
    assert layers_on_host(llm) == [1, 2, 3]
    assert logprobs(llm) == logprobs(LLM(folder, backend="mosaic", **SIZES))


@pytest.mark.slow
def test_new_weights_and_adapters_leave_the_layers_on_the_host(tmp_path):
    model = tiny_model(num_layers=3)
    write_lora(tmp_path / "lora", model, 0)
    engines = [LLM(model, gpu_weights_percent=share, max_loras=1, **SIZES) for share in (0, 1)]
    for llm in engines:
        llm.load_lora("a", tmp_path / "lora")
        llm.update_weights(blurred(model, 0.1))
    assert [layers_on_host(llm) for llm in engines] == [[0, 1, 2], []]
    assert not any(map(is_on_host, jax.tree.leaves(model)))
    params = SamplingParams(seed=3, max_tokens=12, logprobs=2, lora="a")
    assert logprobs(engines[0], params) == logprobs(engines[1], params)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_next", "gemma4_text", "gpt_oss", "mamba2"])
def test_each_kind_of_family(name):
    llm = LLM(FOLDERS[name], "suffix", gpu_weights_percent=0, **SIZES)
    assert logprobs(llm) == logprobs(LLM(FOLDERS[name], **SIZES))
    assert layers_on_host(llm) or llm._model.budget.least == llm._model.budget.full


def test_a_layers_copies_wait_for_the_input_of_the_layer_before():
    model = tiny_model(num_layers=4)
    tokens = np.ones((1, 2), np.int32)
    run = jax.jit(lambda model: model(tokens, tokens, NoCache())[0])
    traced = run.trace(Budget.of_model(model, 0).placed(model))
    marks = {"optimization_barrier": "w", "device_put": "c"}
    order = "".join(
        "L" if each.params.get("name") == "_run_layer" else marks.get(each.primitive.name, "")
        for each in traced.jaxpr.eqns
    )
    fetch = "w" + "c" * 4
    assert order.endswith(fetch + (fetch + "L") * 3 + "L")
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("pinned_host") == 4 * 4
    assert "device_put" not in str(run.trace(model).jaxpr)


@settings(derandomize=True, max_examples=200)
@given(
    st.lists(st.integers(1, 1000), min_size=1, max_size=12), st.integers(0, 500), st.floats(0, 1), st.integers(0, 9000)
)
def test_what_stays_and_what_is_in_flight_fit_the_budget(layers, others, share, free):
    budget = Budget(tuple(layers), others, share)
    streamed = layers[budget.resident :]
    assert budget.full - budget.on_host + sum(sorted(streamed)[-2:]) <= budget.limit
    suggested = budget.share_within(free)
    assert free < budget.least if suggested is None else Budget(tuple(layers), others, suggested).limit <= free


@pytest.mark.parametrize(
    ("free", "advice"), [(24, "--gpu-weights-percent 0.2,"), (4, "--gpu-weights-percent 0,"), (3, None)]
)
def test_the_error_suggests_a_share_that_fits(free, advice, monkeypatch):
    for module in (streamed_weights, memory):
        monkeypatch.setattr(module, "free_device_bytes", lambda _: free * GB)
    with pytest.raises(ConfigError, match=rf"big needs 72.0 GB .* {free}.0 GB is free") as caught:
        streamed_weights.check_budget("big", Budget((GB,) * 70, 2 * GB, 1))
    assert advice in str(caught.value) if advice else "--gpu-weights-percent" not in str(caught.value)


def test_more_than_jax_would_pin_is_refused_with_the_setting_that_allows_it(monkeypatch):
    for module in (streamed_weights, memory):
        monkeypatch.setattr(module, "free_device_bytes", lambda _: 24 * GB)
    monkeypatch.setattr(streamed_weights, "free_host_bytes", lambda: 500 * GB)
    monkeypatch.delenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", raising=False)
    budget = Budget((2 * GB,) * 70, 2 * GB, 0)
    with pytest.raises(ConfigError, match="XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB=143"):
        streamed_weights.check_budget("big", budget)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "143")
    streamed_weights.check_budget("big", budget)


def test_what_cannot_stream_is_refused_by_name():
    for share in (50, -0.1, "0.5", float("nan")):
        with pytest.raises(ConfigError, match="from 0 to 1"):
            LLM(tiny_model(), gpu_weights_percent=share)
    with pytest.raises(ConfigError, match="cannot go with tensor or pipeline parallelism"):
        LLM(tiny_model(), gpu_weights_percent=0.5, tensor_parallel_size=2)
    with pytest.raises(ConfigError, match="encoder-decoder"):
        LLM(FOLDERS["llama"].parents[1] / "seq2seq/t5", gpu_weights_percent=0.5)
    with pytest.raises(DrafterError, match="self"):
        LLM(tiny_model(num_layers=3), "self", gpu_weights_percent=0)
