import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from specjax.decode import Sampling, noise, select
from tests.decode.reference import shaped_probabilities


@pytest.mark.parametrize(("width", "k"), [(700, 31), (5000, 10), (49_153, 4)])
def test_staged_top_k_equals_a_sort(width, k):
    x = np.random.default_rng(width).standard_normal((3, width)).astype(np.float32)
    x[0, 100 : 100 + k] += 10  # all in one block
    x[1, -1] = 10  # in the padded block
    np.testing.assert_array_equal(jax.jit(select.staged_top_k, static_argnums=1)(x, k), np.argsort(-x)[:, :k])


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
