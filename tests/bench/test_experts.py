import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import load_model
from specjax.bench.measure.experts import Tally, counted
from specjax.bench.measure.limit import round_bytes
from specjax.bench.results.report import Report
from specjax.cache.layout import CacheLayout
from specjax.cache.paged import KVCache
from specjax.decode.drafting.drafter import Plain
from specjax.model.families.mixtral import Mixtral
from specjax.model.layers.experts import expert_bytes
from specjax.model.presets import preset_config, sizes
from specjax.model.registry import abstract_model
from specjax.paged_attention.pages import PAGE_SIZE
from tests.model.test_families import FOLDERS


def test_the_bytes_of_a_round_leave_the_experts_to_be_counted():
    model = abstract_model(preset_config("mixtral-8x7b"), "bfloat16")
    assert expert_bytes(model) == 2 * 32 * 8 * 3 * 4096 * 14_336
    others = 2 * (32 * 4096 * (6144 + 4096 + 8) + 32_000 * 4096)
    assert round_bytes(model, Plain(), 1, 0) == pytest.approx(others, rel=1e-3)


@pytest.mark.parametrize("name", ["mixtral", pytest.param("granitemoe", marks=pytest.mark.slow)])
def test_padding_and_idle_rows_go_to_no_expert(name):
    model, tally = load_model(FOLDERS[name], "float32"), Tally()
    experts = model.config.experts

    @jax.jit
    def run(model, live):
        layout = CacheLayout.whole(model.cache_specs())
        cache = KVCache(layout.create_pools([3], PAGE_SIZE), (jnp.array([[1], [2]]),), layout)
        cache = cache.extend("xla", prefix=jnp.zeros(2, int), live=live, mask=16)
        return model(jnp.arange(32).reshape(2, 16), jnp.tile(jnp.arange(16), (2, 1)), cache)[0]

    for live, expected in (([0, 0], 0), ([1, 0], experts.top_k), ([16, 16], experts.count)):
        before = tally.experts
        run(counted(model, tally), np.array(live)).block_until_ready()
        jax.effects_barrier()
        assert tally.experts - before == 2 * expected
    assert tally.bytes == tally.experts * expert_bytes(model) // (2 * experts.count)


@pytest.mark.slow
def test_rounds_report_the_distinct_experts(bench, tmp_path, monkeypatch):
    settings = {"vocab_size": 64, "num_local_experts": 16, "num_experts_per_tok": 2} | sizes(2, 32, 64, 4, 2)
    monkeypatch.setitem(Mixtral.presets, "mixture", settings)
    drafter = ("--drafter", "mixture,depth=2,top_k=2", "--accept", 2)
    code, out = bench("rounds", "mixture", "--context", 40, *drafter, "--no-first-token", "--out", tmp_path)
    plain, tree = Report.load(tmp_path / "rounds.json").tables["rounds"]
    assert code == 0 and "random router" in out
    assert plain["distinct_experts"] == 2 < tree["distinct_experts"] < 16
