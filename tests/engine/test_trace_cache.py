"""A second start finds its programs without tracing them, and never finds another's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from specjax import LLM, ConfigError, SamplingParams
from specjax.engine.executor import trace_cache
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.engine.executor.trace_cache import TraceCache
from tests.engine.checks import no_compiling, outputs
from tests.tiny_models import tiny_model

X = np.arange(4, dtype=np.float32)
ENCODER = RequestEncoder(8, 16, 1)


@pytest.fixture
def folder(tmp_path):
    settings = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield tmp_path


def start(x=X, encoder=ENCODER):
    """Runs a program as a new process would, and says whether that traced it."""
    traced = []

    def scaled(x, encoder):
        traced.append(True)
        return {"y": jnp.cumsum(x) * encoder.vocab_size}

    function = jax.jit(scaled, static_argnames="encoder")
    program = TraceCache("label").program("scaled", (x, encoder), lambda: function.lower(x, encoder).compile())
    np.testing.assert_array_equal(program(x)["y"], x.cumsum() * encoder.vocab_size)
    return bool(traced)


def test_whatever_decides_a_program_is_in_its_key(folder, monkeypatch):
    assert [start(), start(), start(2 * X), start(encoder=RequestEncoder(8, 16, 1))] == [True, False, False, False]
    assert start(X[:3]) and start(X.astype(np.int32)) and start(encoder=RequestEncoder(8, 17, 1))
    with jax.default_matmul_precision("bfloat16"):
        assert start()
    for change in (
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false"),
        lambda patch: patch.setattr(trace_cache, "_code_digest", lambda: "another release"),
        lambda patch: patch.setattr(trace_cache, "_machine", lambda: "another processor"),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert [start(), start()] == [True, False]  # the first finds JAX's entry, and the second needs it


@pytest.mark.parametrize("function", [start, lambda logits, seen: logits])
def test_a_program_with_the_users_code_is_always_traced(folder, function):
    encoder = dataclasses.replace(ENCODER, processors=(function,))
    assert start(encoder=encoder) and start(encoder=encoder)


@pytest.mark.parametrize("pattern", ["specjax-traces/*", "jit_scaled-*"])
def test_a_damaged_or_missing_entry_is_made_again(folder, pattern):
    start()
    for path in folder.glob(pattern):
        path.write_bytes(path.read_bytes()[:-1]) if "traces" in pattern else path.unlink()
    assert [start(), start()] == [True, False]


def test_a_second_engine_compiles_nothing_and_gives_the_same_tokens(folder):
    model = tiny_model()

    def answers(llm):
        return outputs(llm.generate([[1, 2, 3] * 25], SamplingParams(seed=1, max_tokens=6)))

    jax.clear_caches()  # a program that an earlier test left in memory never reaches the disk
    first = answers(LLM(model, max_num_seqs=1, max_model_len=91, trace_cache=True))
    second = LLM(model, max_num_seqs=1, max_model_len=91, trace_cache=True)
    jax.clear_caches()
    with no_compiling():
        assert answers(second) == first
    second.update_weights(tiny_model(seed=1))
    assert answers(second) != first


def test_it_needs_a_cache_on_a_local_disk(monkeypatch):
    monkeypatch.setattr(trace_cache, "local_cache_folder", lambda: None)
    with pytest.raises(ConfigError, match="JAX_COMPILATION_CACHE_DIR"):
        LLM(tiny_model(), trace_cache=True)
