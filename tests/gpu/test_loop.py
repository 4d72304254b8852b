"""On a GPU the loop is one CUDA graph, so the host reads nothing while it runs."""

import jax
import jax.numpy as jnp
import pytest

from specjax import LLM, BeamSearchParams
from specjax.decode import COMPILER_OPTIONS, DraftModel, DynamicTree, Sampling, generate, pad_prompts
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.gpu


OPTIONS = COMPILER_OPTIONS | {"xla_enable_command_buffers_during_profiling": True}


def small_model():
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tiny_model(hidden_size=128, head_dim=64))


def reads_by_the_host(function, folder):
    model = small_model()
    sampling, drafter = Sampling.create(1, temperature=1, top_p=0.9), DraftModel(DynamicTree(3, 2, 6), model)
    prompts = jax.device_put(pad_prompts([[1, 2, 3]]))

    def run():
        return jax.block_until_ready(function(model, *prompts, max_tokens=100, drafter=drafter, sampling=sampling))

    first = run()
    assert (first.backend, first.lengths.tolist()) == ("mosaic", [100])
    return reads_during(run, folder)


def reads_during(run, folder):
    with jax.profiler.trace(folder):
        run()
    trace = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    lines = [line for plane in trace.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    return sum("MemcpyD2H" in event.name for line in lines for event in line.events)


def test_with_our_options_the_host_never_waits(tmp_path):
    assert reads_by_the_host(jax.jit(generate, static_argnames="max_tokens", compiler_options=OPTIONS), tmp_path) == 0


def test_without_them_it_waits_in_every_round(tmp_path):
    assert reads_by_the_host(jax.jit(generate, static_argnames="max_tokens"), tmp_path) >= 25


def test_a_burst_of_beam_search_is_one_graph_too(tmp_path):
    llm = LLM(small_model(), backend="mosaic", max_num_seqs=4, kv_cache_tokens=1024)
    request = llm._input_processor.search([1], BeamSearchParams(beam_width=4, max_tokens=50, ignore_eos=True))
    runner = llm._runner
    runner.admit(0, runner.request_encoder.row(request, 0), [()])
    runner.prefill([0], runner.chunk_widths[0], [0])
    runner.begin_search(0, request, [0])

    def twenty_steps():
        return jax.block_until_ready(runner.search([0], 1, 4, 20, [None]))

    assert twenty_steps().choices.made.sum() == 20
    assert reads_during(twenty_steps, tmp_path) == 0


def test_the_top_k_and_top_p_searches_stay_behind_their_conditions():
    arguments = Sampling.create(1), jnp.zeros((1, 1, 4096)), jnp.ones(1, bool)
    assert jax.jit(Sampling.shaped).lower(*arguments).compile().as_text().count(" conditional(") == 2
