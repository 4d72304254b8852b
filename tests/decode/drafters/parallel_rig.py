"""What the tests of Medusa and DFlash share."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoint.folder import open_checkpoint
from specjax.decode import Chunk, Sampling, step_rounds
from specjax.decode.generation import begin, create_pools
from specjax.decode.state import slots_per_round
from specjax.model.target import FINAL_STATE

GOLDEN = Path(__file__).parents[2] / "golden"

_PAGE_SIZE = 4
_CHUNK = 16


def edited(folder, *, drop=(), add=None, **settings):
    """A golden checkpoint with other settings or tensors. A setting of None counts as missing."""
    checkpoint = open_checkpoint(GOLDEN / folder)
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(drop)}
    return dataclasses.replace(checkpoint, config=checkpoint.config | settings, tensors=tensors | (add or {}))


def _start(target, drafter, tokens):
    """One row, with pages for all of `tokens`, and NaN in every slot."""
    pools = create_pools(target, drafter, batch=1, max_length=len(tokens) + 1, page_size=_PAGE_SIZE)
    pools = jax.tree.map(lambda data: jnp.full_like(data, jnp.nan), pools)
    speculator, state = begin(
        target, tokens[None], jnp.array([len(tokens)]), max_tokens=1, drafter=drafter, pools=pools
    )
    return speculator, state.reserve(jnp.array([True]), len(tokens) + slots_per_round(speculator.drafter))


@jax.jit
def _every_state(target, tokens):
    speculator, state = _start(target, None, tokens)
    context = state.context(speculator, jnp.array([True]))
    cache = context.cache(state.pools[0], prefix=state.rows.cached, live=len(tokens), mask=len(tokens))
    taps = (*range(target.config.num_layers + 1), FINAL_STATE)
    return target(tokens[None], jnp.arange(len(tokens))[None], cache, taps)[1]


@jax.jit
def _logits_at(target, drafter, tokens, anchors, states):
    speculator, state = _start(target, drafter, tokens)

    def one_round(memory, span):
        start, anchor = span[:1], span[1:]
        rows = state.rows.replace(lengths=anchor + 1, cached=anchor)
        context = state.replace(rows=rows).context(speculator, jnp.array([True]))
        tapped = states[:, start + jnp.arange(_CHUNK)][:, :, np.array(drafter.taps)]
        memory = drafter.commit(context, memory, Chunk(start, anchor - start, rows.window(start, _CHUNK + 1), tapped))
        tree, memory = drafter.propose(context, memory)
        return memory, (tree.drawn_from[0, :-1], tree.tokens[0, 1:])

    return jax.lax.scan(one_round, state.memory, jnp.stack([jnp.pad(anchors[:-1], (1, 0)), anchors], axis=1))[1]


def assert_matches_oracle(target, drafter, family, name):
    """Draft a chain at each of the oracle's anchors in turn, carrying the drafter's memory from one to the next."""
    golden = np.load(GOLDEN / family / "expected.npz")
    tokens = golden["tokens"]
    logits, drafts = _logits_at(target, drafter, tokens, golden["anchors"], _every_state(target, tokens))
    expected = golden[name][:, : drafter.depth]
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
    np.testing.assert_array_equal(drafts, expected.argmax(axis=-1))


def without_opinion(target):
    """With logits of zero, the noise alone chooses each token."""
    target = jax.tree.map(np.asarray, target)
    target.head.weight.set_value(np.zeros(target.head.weight.shape, np.float32))
    return target


def assert_shares_noise(target, drafter, token_ids):
    """Neither has an opinion, so a chain's draft is right whenever the target's token is among `token_ids`."""
    sampling = Sampling.create(2, temperature=1.0, seed=np.array([3, 4]))
    deepest = 0
    for info in step_rounds(target, [[1, 2, 3], [4]], max_tokens=60, drafter=drafter, sampling=sampling):
        for row in range(2):
            for draft, token in zip(info.tree.tokens[row, 1:], info.emitted(row), strict=False):
                assert (draft == token) == (token in token_ids)
            deepest = max(deepest, len(info.emitted(row)) - 1)
    assert deepest == drafter.depth
