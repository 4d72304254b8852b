import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from specjax.decode import Sampling
from specjax.decode.sampling import noise, select
from specjax.errors import RequestError
from tests.decode.reference import shaped_probabilities


@pytest.mark.parametrize(("width", "k"), [(700, 31), (5000, 10), (49_153, 4)])
def test_staged_top_k_equals_a_sort(width, k):
    x = np.random.default_rng(width).standard_normal((3, width)).astype(np.float32)
    x[0, 100 : 100 + k] += 10  # all in one block
    x[1, -1] = 10  # in the padded block
    np.testing.assert_array_equal(jax.jit(select.staged_top_k, static_argnums=1)(x, k), np.argsort(-x)[:, :k])


@pytest.mark.parametrize("width", [1025, 32_000])
def test_drafts_by_groups_are_the_likeliest_but_for_a_rare_miss(width):
    x = 6 * np.random.default_rng(0).standard_normal((200, width), np.float32)
    log_probs, index = map(np.asarray, jax.jit(select.likeliest_of_groups, static_argnums=1)(x, 10))
    best = np.argsort(-x)[:, :10]
    rivals = (best[:, :, None] % 512 == best[:, None] % 512) & np.tri(10, k=-1, dtype=bool)
    for row, hidden in enumerate(rivals.any(axis=-1)):
        assert index[row, : 10 - hidden.sum()].tolist() == best[row, ~hidden].tolist()
    assert 0 < rivals.sum() < 0.02 * best.size and (np.diff(log_probs) <= 0).all()
    total = scipy.special.logsumexp([x[:, group::512].max(axis=-1) for group in range(512)], axis=0)
    np.testing.assert_allclose(log_probs, np.take_along_axis(x, index, axis=-1) - total[:, None], atol=1e-4)


def test_drafts_by_groups_differ_and_stay_finite_when_few_tokens_are_allowed():
    x = np.full(2000, np.finfo(np.float32).min)
    x[[1999, 7]] = 1, 0
    log_probs, index = select.likeliest_of_groups(x, 5)
    assert index[:2].tolist() == [1999, 7] and len(set(index.tolist())) == 5 and np.isfinite(log_probs).all()
    np.testing.assert_allclose(np.exp(log_probs), [*jax.nn.softmax(np.array([1.0, 0])), 0, 0, 0], atol=1e-6)


def test_staged_top_k_breaks_ties_towards_the_front():
    x = np.array([0, -np.inf, 0, 1, -np.inf, 0], np.float32)
    assert select.staged_top_k(x, 6).tolist() == [3, 0, 2, 5, 1, 4]


@pytest.mark.parametrize("bits", [2, 4])
def test_the_floor_is_an_entry_found_exactly(bits):
    x = np.random.default_rng(0).standard_normal((40, 40)).astype(np.float32)
    search = jax.jit(
        lambda x: select.search_floor(x, jax.numpy.ones_like(x), 1.0 + np.arange(40), bits=bits, unroll=False)
    )
    np.testing.assert_array_equal(search(x), np.diag(-np.sort(-x)))


def test_each_row_is_cut_as_a_sort_would_cut_it():
    random, rows = np.random.default_rng(0), 300
    logits = (3 * random.standard_normal((rows, 2, 50))).astype(np.float32)
    logits[::7] -= 40  # all negative
    temperature = random.choice([0.3, 1, 2], rows)
    top_k, top_p = random.choice([0, 1, 2, 17, 50, 99], rows), random.choice([1e-6, 0.3, 0.9, 1], rows)
    sampling = Sampling.create(rows, temperature=temperature, top_k=top_k, top_p=top_p)

    shaped = np.asarray(jax.jit(Sampling.shaped)(sampling, logits, np.ones(rows, bool)))
    for row in range(rows):
        expected = shaped_probabilities(logits[row], temperature[row], top_k[row], top_p[row])
        np.testing.assert_array_equal(np.isfinite(shaped[row]), expected > 0)
        np.testing.assert_allclose(scipy.special.softmax(shaped[row], axis=-1), expected, atol=1e-4)


def test_the_noise_is_threefry():
    """The all-zero test vector of Random123's Threefry-2x32-20 is the key that the token ids are then run through."""
    zeros = np.zeros((1, 2), np.uint32)
    bits = noise.random_bits(zeros, zeros[0, :1], zeros[:, :1], np.arange(1))
    expected = jax.extend.random.threefry_2x32(np.array([0x6B200159, 0x99BA4EFE], np.uint32), zeros[0])
    assert bits.item() == expected[0].item()


def test_the_noise_is_gumbel_and_differs_with_each_of_its_inputs():
    sampling = Sampling.create(4, temperature=1, seed=np.array([1, 2, 1 + 2**32, 1]), sample=np.array([0, 0, 0, 1]))
    draws = np.asarray(jax.jit(Sampling.noisy)(sampling, np.zeros((4, 2, 20_000), np.float32), np.tile([5, 6], (4, 1))))
    assert scipy.stats.kstest(draws.ravel(), "gumbel_r").pvalue > 0.001
    assert np.abs(np.corrcoef(draws.reshape(8, -1)) - np.eye(8)).max() < 0.04
    assert np.isfinite(noise.gumbel(np.array([0, 2**32 - 1], np.uint32))).all()


def seeds_of(batch, seed):
    return [tuple(words) for words in Sampling.create(batch, seed=seed).seed.tolist()]


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey, lambda n: jax.random.key(n, impl="rbg")])
def test_a_key_gives_each_row_its_own_stream_at_any_batch_size(make):
    three = seeds_of(3, make(7))
    assert len({*three, *seeds_of(3, make(8)), (0, 0), (7, 0)}) == 8
    assert seeds_of(2, make(7)) == three[:2]
    traced = jax.jit(lambda key: Sampling.create(2, seed=key).seed)(make(7))
    assert list(map(tuple, traced.tolist())) == three[:2]


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_with_a_key_for_each_row_a_row_follows_its_own(make):
    keys = jax.random.split(make(7), 2)
    assert seeds_of(2, keys) == seeds_of(2, keys[::-1])[::-1]
    assert len(set(seeds_of(2, keys))) == 2


def test_integer_seeds_are_their_own_words():
    assert seeds_of(2, 7) == [(7, 0), (7, 0)]
    for pair in ([0, 7], np.array([0, 7], np.uint32), jax.numpy.array([0, 7])):
        assert seeds_of(2, pair) == [(0, 0), (7, 0)]
    assert seeds_of(2, [1, 2**64 - 2]) == [(1, 0), (2**32 - 2, 2**32 - 1)]
    with jax.enable_x64(True):
        assert seeds_of(1, jax.numpy.array(5 + 2**33)) == seeds_of(1, 5 + 2**33) == [(5, 2)]


@pytest.mark.parametrize(("seed", "cause"), [(0.5, "integers"), (None, "integers"), ([1, 2, 3], "one per row")])
def test_what_is_no_seed_is_refused(seed, cause):
    with pytest.raises(RequestError, match=cause):
        Sampling.create(2, seed=seed)
