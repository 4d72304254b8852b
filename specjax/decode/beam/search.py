"""Beam search on the paged cache: `prefill_prompt`, then `beam_search`. They overwrite any page of the pool."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.decode.beam.choice import Beams, BeamSettings, Group, extend_groups
from specjax.decode.beam.pages import first_table, follow_parents
from specjax.kernels.choice import Backend
from specjax.model.families.llama import Llama
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.pages import pages_for
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct


class _Search(Struct):
    pool: Pool
    table: Int[Array, "W P"]
    groups: Group  # stacked
    steps: Int[Array, ""]
    finite: Bool[Array, ""]


@jax.named_scope("prefill")
def prefill_prompt(
    target: Llama, pool: Pool, prompt: Int[Array, " T"], length: Int[Array, ""], backend: Backend, chunk: int
) -> Pool:
    """Cache all but the last of the prompt's `length` tokens, once for all beams. T is the longest context."""
    table = first_table(pool, 1, length, len(prompt))

    def cache_chunk(index: Int[Array, ""], pool: Pool) -> Pool:
        start = (index * chunk)[None]
        live = jnp.minimum(length - 1 - start, chunk)
        cache = PagedCache.extend(pool, table, backend, prefix=start, live=live, mask=chunk)
        positions = start[:, None] + jnp.arange(chunk)
        return target(prompt.at[positions].get(mode="clip"), positions, cache)[2].pool

    return lax.fori_loop(0, pages_for(length - 1, chunk), cache_chunk, pool)


def beam_search(
    target: Llama,
    pool: Pool,
    prompt: Int[Array, " T"],
    length: Int[Array, ""],
    settings: BeamSettings,
    backend: Backend,
) -> tuple[Beams, Bool[Array, ""], Pool]:
    """The ended beams of all groups, whether the logits were finite throughout, and the pool.

    The pool must hold the prompt and have `pages_needed` pages, and `length + max_tokens` must be at most T.
    """
    width, size = settings.width, settings.width // settings.groups

    def unfinished(search: _Search) -> Bool[Array, ""]:
        return (search.steps < settings.max_tokens) & ~search.groups.done.all() & search.finite

    def step(search: _Search) -> _Search:
        cached = length - 1 + search.steps
        parents = search.groups.parents + size * jnp.arange(settings.groups)[:, None]
        # At first only row 0 holds the prompt's partial page.
        parents = jnp.where(search.steps == 0, 0, parents.ravel())
        pool, table = follow_parents(search.pool, search.table, parents, cached)

        prefix = jnp.full(width, cached)
        cache = PagedCache.extend(pool, table, backend, prefix=prefix, live=jnp.ones_like(prefix), mask=1)
        final, _, cache = target(search.groups.newest.reshape(width, 1), prefix[:, None], cache)
        logprobs = jax.nn.log_softmax(target.logits(final, backend)).reshape(settings.groups, size, -1)
        broken = jnp.isnan(logprobs)
        groups = extend_groups(search.groups, jnp.where(broken, -jnp.inf, logprobs), settings)
        return _Search(cache.pool, table, groups, search.steps + 1, ~broken.any())

    groups = jax.tree.map(
        lambda x: jnp.stack([x] * settings.groups), Group.start(size, len(prompt), prompt[length - 1])
    )
    start = _Search(pool, first_table(pool, width, length, len(prompt)), groups, jnp.int32(0), jnp.array(True))
    end = lax.while_loop(unfinished, step, start)
    ended = jax.tree.map(lambda field: field.reshape(width, *field.shape[2:]), end.groups.ended)
    return ended.best(width), end.finite, end.pool
