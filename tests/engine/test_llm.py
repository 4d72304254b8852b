import concurrent.futures
import dataclasses
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjax import LLM, SamplingParams, SpecjaxError
from specjax.engine.scheduler import adaptive_controller as controller
from specjax.engine.setup.weights import with_values
from specjax.errors import GenerationError
from tests.engine.checks import assert_pool_is_whole, no_compiling, outputs
from tests.tiny_models import blurred, tiny_model

PROMPTS = ["a", "the cat sat", "on", "mat " * 9, [1], "日本語 “x” 🙂", [5, 6] * 12]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=70, ignore_eos=True),
    SamplingParams(seed=1, max_tokens=90),
    SamplingParams(seed=2**64 - 1, temperature=0.7, top_k=9, max_tokens=3),
    SamplingParams(seed=3, top_p=0.8, max_tokens=None),
    SamplingParams(seed=4, temperature=0.5, top_k=20, top_p=0.9, max_tokens=40),
    SamplingParams(seed=5, max_tokens=1),
    SamplingParams(seed=6, max_tokens=60, speculate=False),
]


@pytest.fixture(scope="module")
def plain(make_llm):
    llm = make_llm(None)
    return [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


def test_the_compile_watch_can_fail():
    with pytest.raises(AssertionError), no_compiling():
        jax.jit(lambda x: x * 3)(1)


def test_a_queue_of_mixed_requests_gives_what_each_gives_alone_and_plain(make_llm, plain):
    llm = make_llm()
    results = llm.generate(PROMPTS, PARAMS)
    assert outputs(results) == outputs(plain)
    assert {result.finish_reason for result in results} == {"stop", "length"}
    assert results[0].stats.tokens_per_round > 1.5
    assert results[-1].stats.drafted == 0
    assert (results[0].backend, results[0].fidelity) == ("native", "same text")
    assert_pool_is_whole(llm)


def test_stats_add_up(make_llm):
    [result] = make_llm().generate(PROMPTS[:1], PARAMS[0])
    stats = result.stats
    assert sum(stats.run_lengths) == stats.rounds
    assert sum(length * count for length, count in enumerate(stats.run_lengths, 1)) == len(result.token_ids) == 70
    assert stats.drafted == 6 * stats.rounds
    assert stats.accepted in (70 - stats.rounds, 71 - stats.rounds)
    assert len(stats.acceptance_by_depth) == 3
    assert stats.acceptance_by_depth[0] == pytest.approx(
        1 - stats.run_lengths[0] / stats.rounds, abs=1.1 / stats.rounds
    )


def test_any_of_the_eos_ids_ends_a_request_and_gives_no_text(make_llm, model):
    llm = make_llm()
    results = llm.generate(
        [[1]] * 16, [SamplingParams(seed=seed, temperature=9, max_tokens=None) for seed in range(16)]
    )
    stopped = [result for result in results if result.finish_reason == "stop"]
    assert {result.token_ids[-1] for result in stopped} == set(model.config.eos_token_ids)
    for result in stopped:
        assert not set(result.token_ids[:-1]) & set(model.config.eos_token_ids)
        detokenizer = llm.tokenizer.detokenizer([1])
        assert result.text == detokenizer.push(result.token_ids[:-1]) + detokenizer.flush()


def test_an_unseeded_request_reports_a_seed_that_repeats_it(make_llm):
    llm = make_llm()
    first, second = llm.generate(["a", "a"], SamplingParams(ignore_eos=True))
    assert first.token_ids != second.token_ids
    assert llm.generate("a", SamplingParams(seed=first.seed, ignore_eos=True))[0].token_ids == first.token_ids


def test_prompts_up_to_the_limit_end_with_length(make_llm):
    lengths, params = range(184, 193), SamplingParams(temperature=0, ignore_eos=True)
    prompts = [np.arange(length) for length in lengths]
    results = make_llm().generate(prompts, params)
    assert [(len(result.token_ids), result.finish_reason) for result in results] == [
        (192 - n, "length") for n in lengths
    ]
    assert outputs(results) == outputs(make_llm(None).generate([p], params)[0] for p in prompts)


def test_a_stream_joins_to_the_result(make_llm, plain):
    deltas = list(make_llm().stream(PROMPTS[0], PARAMS[0]))
    assert len(deltas) > 1
    assert "".join(delta.text for delta in deltas) == plain[0].text
    assert [token for delta in deltas for token in delta.token_ids] == plain[0].token_ids
    assert [delta.result is None for delta in deltas] == [True] * (len(deltas) - 1) + [False]
    assert outputs([deltas[-1].result]) == outputs(plain[:1])


def test_an_open_stream_survives_other_calls_and_a_dropped_one_frees_its_pages(make_llm, plain):
    llm = make_llm()
    kept, dropped = llm.stream(PROMPTS[0], PARAMS[0]), llm.stream(PROMPTS[0], PARAMS[0])
    first, _ = next(kept), next(dropped)
    del dropped
    assert outputs(llm.generate(PROMPTS[2:3], PARAMS[2])) == outputs(plain[2:3])
    assert first.text + "".join(delta.text for delta in kept) == plain[0].text
    assert_pool_is_whole(llm)


def test_threads_share_the_engine(make_llm, plain):
    llm = make_llm()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt, params: llm.generate([prompt], params)[0], PROMPTS, PARAMS))
    assert outputs(results) == outputs(plain)


def test_ctrl_c_cancels_its_own_call_and_the_engine_goes_on(make_llm, plain, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    llm = make_llm()
    stream = llm.stream(PROMPTS[0], PARAMS[0])
    first = next(stream)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
        llm.generate(["a"] * 500, SamplingParams(max_tokens=None, ignore_eos=True))
    assert first.text + "".join(delta.text for delta in stream) == plain[0].text
    assert_pool_is_whole(llm)
    assert llm.metrics().generated_tokens < 500 * 100


@pytest.mark.slow
def test_changing_level_at_every_burst_changes_no_text_and_compiles_nothing(make_llm, plain, monkeypatch):
    llm = make_llm(adaptive=True)
    llm.warm_up([1])
    levels, random = [], np.random.default_rng(0)

    def any_level(self, rows, ready, seconds, in_flight):
        levels.append(int(random.choice(ready)))
        return controller.Choice(levels[-1], 3, stop_loss=(2, 0.5))

    monkeypatch.setattr(controller.AdaptiveController, "choose", any_level)
    with no_compiling():
        results = [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    assert outputs(results) == outputs(plain)
    assert set(levels) == {0, 1, 3}


def test_update_weights_swaps_values_with_no_compile_and_no_transfer(make_llm, model, plain):
    llm, trained = make_llm(None), blurred(model, 0.5)
    expected = make_llm(None, trained).generate(PROMPTS[:1], PARAMS[0])
    assert outputs(expected) != outputs(plain[:1])
    before = jax.tree.map(np.array, trained)
    with no_compiling():
        for weights, wanted in ((trained, expected), (nnx.state(model), plain[:1])):
            with jax.transfer_guard("disallow"):
                llm.update_weights(weights)
            assert outputs(llm.generate(PROMPTS[:1], PARAMS[0])) == outputs(wanted)
    jax.tree.map(np.testing.assert_array_equal, trained, before)


def test_the_callers_module_is_not_tracked_and_deleted_arrays_are_named(make_llm, model, plain):
    own = blurred(model, 0)
    llm = make_llm(None, own)
    array = own.norm.weight[...]
    own.norm.weight[...] = -array
    assert outputs(llm.generate(PROMPTS[:1], PARAMS[0])) == outputs(plain[:1])
    jax.jit(lambda x: x + 1, donate_argnums=0)(llm._runner.speculator.target.norm.weight.get_value())
    with pytest.raises(GenerationError, match="update_weights"):
        llm.generate(PROMPTS[:1], PARAMS[0])
    llm.update_weights(model)
    assert outputs(llm.generate(PROMPTS[:1], PARAMS[0])) == outputs(plain[:1])


def test_new_values_go_to_their_own_layers_past_the_tenth():
    old, new = tiny_model(0, num_layers=12), tiny_model(1, num_layers=12)
    jax.tree.map(np.testing.assert_array_equal, with_values(old, nnx.state(new), jnp.float32), new)


def test_weights_of_another_shape_are_refused(make_llm, model):
    wider = jax.tree.map(lambda x: np.zeros((*x.shape[:-1], 64), x.dtype), model)
    with pytest.raises(SpecjaxError, match=r"embedding.weight is \[320, 64\], and should be \[320, 32\]"):
        make_llm(None).update_weights(wider)


def test_non_finite_logits_are_an_error_and_leave_the_engine_whole(make_llm, model, plain):
    broken = blurred(model, 0)
    broken.head.weight[...] = broken.head.weight[...].at[11, 0].set(jnp.nan)
    llm = make_llm(None, broken)
    with pytest.raises(GenerationError, match="NaN"):
        llm.generate("a")
    assert_pool_is_whole(llm)


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([[]], None, "empty"),
        (["ok", [1] * 193], None, "Prompt 2: .*193 tokens.*192"),
        ([[1, 320]], None, "320 is outside"),
        ([[1, -1]], None, "-1 is outside"),
        ([1, 2], None, "list of token ids"),
        ([[1.0]], None, "list of token ids"),
        (["a", "b"], [SamplingParams()], "2 prompts and 1 params"),
        (["a"], {"temperature": 0}, "must be a SamplingParams"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(make_llm, prompts, params, message):
    llm = make_llm(None)
    with pytest.raises(SpecjaxError, match=message):
        llm.generate(prompts, params)
    assert llm._runner._device is None


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", -0.1),
        ("top_k", 1.5),
        ("seed", -1),
        ("max_tokens", 0),
    ],
)
def test_a_bad_parameter_is_named(field, value):
    with pytest.raises(SpecjaxError, match=f"{field} must be"):
        dataclasses.replace(SamplingParams(), **{field: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 193}, "only 192 positions"),
        ({"max_model_len": 192, "kv_cache_tokens": 64}, "room for a context of 62 tokens, not 192"),
        ({"kv_cache_tokens": 10**15}, "GB is free"),
        ({"max_num_seqs": 0}, "max_num_seqs must be"),
        ({"backend": "mosaic"}, "cannot run here"),
        ({"dtype": "int8"}, "int8"),
        ({"acceptance": "best"}, "acceptance must be one of"),
        ({"acceptance": "threshold:0.5"}, "single,accumulated"),
        ({"acceptance": "threshold:0,1"}, "single must be above 0"),
        ({"acceptance": "typical", "adaptive": True}, "would change a seed's text"),
    ],
)
def test_a_bad_setting_is_refused_at_load(make_llm, options, message):
    with pytest.raises(SpecjaxError, match=message):
        make_llm(None, **options)


@pytest.mark.parametrize("drafter", ["ngram", "tree"])
def test_rejection_sampling_refuses_drafts_that_are_not_true_draws(make_llm, drafter):
    with pytest.raises(SpecjaxError, match="true draws"):
        make_llm(drafter, acceptance="rejection")


def test_a_context_that_was_not_asked_for_is_shortened_with_a_notice(model, caplog):
    assert LLM(model, kv_cache_tokens=128).max_model_len == 126
    assert "room for 126 of the model's 192" in caplog.text


def test_without_a_tokenizer_ids_go_in_and_out(make_llm, plain):
    llm = make_llm(None, tokenizer=None)
    [result] = llm.generate([plain[0].prompt_token_ids], PARAMS[0])
    assert (result.token_ids, result.text) == (plain[0].token_ids, None)
    with pytest.raises(SpecjaxError, match="no tokenizer"):
        llm.generate("a")
