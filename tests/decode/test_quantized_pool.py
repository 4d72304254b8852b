"""Speculation changes nothing when the target's pool is quantized."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.cache.layout import CacheLayout
from specjax.cache.paged import KVCache
from specjax.decode import DraftModel, DynamicTree, Sampling, StaticTree, create_pools, jit_generate, pad_prompts
from specjax.decode.drafters.sparse import Sparse
from specjax.paged_attention.pool import Pool
from tests.tiny_models import blurred, tiny_model

TARGET = tiny_model(num_layers=1)
PROMPTS = pad_prompts([np.random.default_rng(length).integers(32, size=length).tolist() for length in (60, 7)])
MAX_TOKENS = 80
TREE = DraftModel(StaticTree([[0], [1], [0, 0], [1, 0]]), blurred(TARGET))


def generated(drafter, code):
    """A greedy row and one at temperature 1, from a pool full of stale NaN."""
    pools = create_pools(TARGET, drafter, batch=2, max_length=60 + MAX_TOKENS)
    layers, pages, _, *page = pools.target[0].data.shape
    pool = Pool.create(layers, pages, *page, code)
    pool = pool.replace(data=jnp.full_like(pool.data, -1), scales=jnp.full_like(pool.scales, jnp.nan))
    sampling = Sampling.create(2, temperature=np.float32([0, 1]), seed=np.arange(2))
    options = {"drafter": drafter, "sampling": sampling, "pools": pools.replace(target=(pool,))}
    return jit_generate(TARGET, *PROMPTS, max_tokens=MAX_TOKENS, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "code"),
    [
        pytest.param(TREE, "float8_e4m3fn", id="tree, fp8"),
        pytest.param(TREE, "int8", id="tree, int8"),
        pytest.param(Sparse(DynamicTree(2, 2, 5), budget=48), "float8_e4m3fn", id="window"),
        pytest.param(Sparse(StaticTree.chain(2), budget=48, selection="snapkv"), "int8", id="snapkv"),
    ],
)
def test_drafters_give_plain_decodings_ids(drafter, code):
    plain, drafted = generated(None, code), generated(drafter, code)
    assert plain.lengths.tolist() == [MAX_TOKENS] * 2
    np.testing.assert_array_equal(drafted.tokens, plain.tokens)
    assert np.all(drafted.counts.accepted > MAX_TOKENS / 4)  # far above chance


def test_a_beam_that_forks_takes_the_scales_too():
    @jax.jit
    def forked(keys):
        pool = Pool.create(1, 3, 1, 4, 8, "int8").write(0, 4 + jnp.arange(3)[None], keys, -keys)
        cache = KVCache((pool,), (jnp.array([[1], [2]]),), CacheLayout.whole(TARGET.cache_specs()))
        return cache.fork(jnp.array([0, 0]), jnp.array([3, 3]), 4).pools[0]

    pool = forked(np.random.default_rng(0).standard_normal((1, 3, 1, 8), np.float32))
    for array in map(np.asarray, (pool.data, pool.scales)):
        assert array[0, 2, :, :, :3].any() and np.array_equal(array[0, 2, :, :, :3], array[0, 1, :, :, :3])
