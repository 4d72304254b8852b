"""Beam search on the paged cache: `prefill_prompt`, then `beam_search`. They overwrite any page of the pool."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.cache.layout import CacheLayout
from specjax.cache.paged import KVCache
from specjax.decode.beam.choice import Beams, BeamSettings, Group, extend_groups
from specjax.decode.beam.pages import first_cache, follow_parents
from specjax.kernels.choice import Backend
from specjax.kernels.invariant import logsumexp
from specjax.model.target import Target
from specjax.paged_attention.pages import pages_for
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct


class _Search(Struct):
    cache: KVCache
    groups: Group  # stacked
    steps: Int[Array, ""]
    finite: Bool[Array, ""]


@jax.named_scope("prefill")
def prefill_prompt(
    target: Target,
    pools: tuple[Pool, ...],
    layout: CacheLayout,
    prompt: Int[Array, " T"],
    length: Int[Array, ""],
    backend: Backend,
    chunk: int,
) -> tuple[Pool, ...]:
    """Cache all but the last of the prompt's `length` tokens, once for all beams. T is the longest context."""
    empty = first_cache(pools, layout, 1, length, len(prompt), chunk)

    def cache_chunk(index: Int[Array, ""], pools: tuple[Pool, ...]) -> tuple[Pool, ...]:
        start = (index * chunk)[None]
        live = jnp.minimum(length - 1 - start, chunk)
        cache = empty.replace(pools=pools).extend(backend, prefix=start, live=live, mask=chunk)
        positions = start[:, None] + jnp.arange(chunk)
        return target(prompt.at[positions].get(mode="clip"), positions, cache)[2].pools

    return lax.fori_loop(0, pages_for(length - 1, chunk), cache_chunk, pools)


def beam_search(
    target: Target,
    pools: tuple[Pool, ...],
    layout: CacheLayout,
    prompt: Int[Array, " T"],
    length: Int[Array, ""],
    settings: BeamSettings,
    backend: Backend,
    chunk: int,
) -> tuple[Beams, Bool[Array, ""], tuple[Pool, ...]]:
    """The ended beams of all groups, whether the logits were finite throughout, and the pools.

    Those must hold the prompt, cached with this `chunk`, and have `pages_needed` pages. `length + max_tokens` must be
    at most T.
    """
    width, size = settings.width, settings.width // settings.groups

    def unfinished(search: _Search) -> Bool[Array, ""]:
        return (search.steps < settings.max_tokens) & ~search.groups.done.all() & search.finite

    def step(search: _Search) -> _Search:
        cached = length - 1 + search.steps
        parents = search.groups.parents + size * jnp.arange(settings.groups)[:, None]
        # At first only row 0 holds the prompt's partial page.
        parents = jnp.where(search.steps == 0, 0, parents.ravel())
        forked = follow_parents(search.cache, parents, cached)

        prefix = jnp.full(width, cached)
        cache = forked.extend(backend, prefix=prefix, live=jnp.ones_like(prefix), mask=1)
        final, _, cache = target(search.groups.newest.reshape(width, 1), prefix[:, None], cache)
        logits = target.logits(final, backend)
        logprobs = (logits - logsumexp(logits)).reshape(settings.groups, size, -1)
        broken = jnp.isnan(logprobs)
        groups = extend_groups(search.groups, jnp.where(broken, -jnp.inf, logprobs), settings)
        return _Search(forked.replace(pools=cache.pools), groups, search.steps + 1, ~broken.any())

    groups = jax.tree.map(
        lambda x: jnp.stack([x] * settings.groups), Group.start(size, len(prompt), prompt[length - 1])
    )
    start = _Search(
        first_cache(pools, layout, width, length, len(prompt), chunk), groups, jnp.int32(0), jnp.array(True)
    )
    end = lax.while_loop(unfinished, step, start)
    ended = jax.tree.map(lambda field: field.reshape(width, *field.shape[2:]), end.groups.ended)
    return ended.best(width), end.finite, end.cache.pools
