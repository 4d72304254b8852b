import jax
import numpy as np

from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.pytree import from_words, to_words


def test_any_bits_in_a_row_come_back_the_same():
    random = np.random.default_rng(0)

    def scrambled(leaf):
        bits = random.integers(2**32, size=leaf.shape, dtype=np.uint32)
        return bits % 2 == 1 if leaf.dtype == bool else bits.view(leaf.dtype)

    blank = RequestEncoder(50, 70, 2).blank()
    row = jax.tree.map(scrambled, blank)
    found = jax.jit(lambda words: from_words(words, blank))(to_words(row))
    assert jax.tree.structure(found) == jax.tree.structure(row)
    for ours, theirs in zip(jax.tree.leaves(jax.device_get(found)), jax.tree.leaves(row), strict=True):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
