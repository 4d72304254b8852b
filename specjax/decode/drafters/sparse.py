"""MagicDec (Sadhukhan et al., 2024): at long contexts the cache is the cost, so draft over a fixed share of it."""

import functools
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.drafters.draft_model import grow_with_model
from specjax.decode.drafting import grow, snapkv
from specjax.decode.drafting.budget_cache import BudgetCache, Entries, common_heads, held_layers
from specjax.decode.drafting.drafter import Chunk, Context, Memory
from specjax.decode.drafting.shapes import check_range
from specjax.decode.tree import MAX_DEPTH, Tree
from specjax.errors import DrafterError
from specjax.kernels.gather import take
from specjax.model.adapters.lora import for_row
from specjax.model.layers.rope import Rotation
from specjax.model.parallel.pipeline import own_layers, stages_of
from specjax.model.target import Target
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct, static

_MAX_BUDGET = 2**16
_WINDOW_SINKS = 16
_LONGEST_COMMIT = MAX_DEPTH + 2


class _Rows(Struct):
    cache: BudgetCache
    in_prompt: Bool[Array, " B"]
    root: Float[Array, "B H"] | None  # a small model's state at the newest token
    sink_entries: Float[Array, "B sinks layers 2 Hkv D"] | None  # at their own positions, if they are to slide


class Sparse(grow.GrowingDrafter):
    """The target, or a small `model`, drafts from the keys and values of `budget` tokens. Verification sees them all.

    "window" keeps the first `sinks` tokens, by default 16, and the latest ones. "snapkv" fills the budget with what
    the end of the prompt attends to; new text then evicts all but the best `sinks` of that, by default half the budget.

    The target's entries are copied from its own cache. A small model runs one token ahead, as in `DraftModel`, and
    has a full cache only under "snapkv", which needs one to choose from.
    """

    model: Target | None = None
    budget: int = static(default=512)
    sinks: int | None = static(default=None)
    selection: Literal["window", "snapkv"] = static(default="window")

    def __post_init__(self) -> None:
        if self.selection not in ("window", "snapkv"):
            raise DrafterError(f"selection must be 'window' or 'snapkv', not {self.selection!r}")
        recent = snapkv.OBSERVED if self.selection == "snapkv" else 1
        check_range(f"With selection {self.selection!r}, budget", self.budget, recent + 1, _MAX_BUDGET)
        if self.sinks is not None:
            check_range(f"With a budget of {self.budget}, sinks", self.sinks, 0, self.budget - recent)

    @property
    def scratch_slots(self) -> int:
        return 0  # drafts go to the rows' own caches

    @property
    def _streams(self) -> bool:
        return self.model is not None and self.selection == "window"

    @property
    def _sinks(self) -> int:
        usual = _WINDOW_SINKS if self.selection == "window" else self.budget - snapkv.OBSERVED
        return min(usual, self.budget // 2) if self.sinks is None else self.sinks

    def horizon(self, target: Target) -> int | None:
        return 0 if self.selection == "window" else None

    def create_memory(self, target: Target, batch: int) -> _Rows:
        model = self.model or target
        config, scratch = model.config, max(1 + super().scratch_slots, _LONGEST_COMMIT)
        sinks = (batch, self._sinks, held_layers(model), 2, *common_heads(model))
        return _Rows(
            cache=BudgetCache.create(model, batch, self.budget, self._sinks, scratch),
            in_prompt=jnp.ones(batch, bool),
            root=None if self.model is None else jnp.zeros((batch, config.hidden_size), model.dtype),
            sink_entries=jnp.zeros(sinks, model.dtype) if self._streams and self._sinks else None,
        )

    def create_pool(self, target: Target, num_pages: int, page_size: int) -> Pool | None:
        if self.model is None:
            return None
        # A pool of no layers takes no memory, and still shows `Pools.backend` the model's heads.
        kv_heads, head_dim = common_heads(self.model)
        layers = 0 if self._streams else held_layers(self.model)
        return Pool.create(layers, num_pages, kv_heads, page_size, head_dim, self.model.dtype)

    def prefill(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        if self.selection == "window":
            return self.commit(context, memory, chunk)

        if self.model is not None:
            assert memory.pool is not None
            width = chunk.tokens.shape[1]
            cache = context.cache(memory.pool, prefix=chunk.start, live=chunk.count + 1, mask=width)
            final, _, cache = self.model(chunk.tokens, chunk.positions(width), cache)
            memory = Memory(memory.rows.replace(root=take(final, chunk.count)), cache.pool)
        [pool] = [memory.pool] if memory.pool else context.target_cache.pools
        rows = _append(context, memory.rows, chunk, pool.read(_addresses(context, chunk, pool)))

        length = chunk.start + chunk.count
        in_prompt = rows.in_prompt & (length < context.rows.lengths - 1)
        due = context.active & rows.in_prompt & ~in_prompt & (length > self.budget)
        compressed = self._compress(context, rows.cache, pool, length, due)
        return memory.replace(rows=rows.replace(cache=compressed, in_prompt=in_prompt))

    def commit(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        if self.model is None:
            entries = own_layers(stages_of(context.target), context.target_cache.read(*_slots(context, chunk)))
            return Memory(_append(context, memory.rows, chunk, entries))

        rows, entries = _stream(context, memory.rows, chunk, self.model)
        if self._streams:
            return memory.replace(rows=_slide_sinks(context, rows, chunk, entries, self.model))
        # The full cache stays whole, since `prefill` reads it again after a pause.
        assert memory.pool is not None
        return Memory(rows, memory.pool.fill(_addresses(context, chunk, memory.pool), entries))

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        model, rows, newest = self.model or context.target, memory.rows, context.rows.cached
        pool, root, filled = rows.cache.pool, rows.root, rows.cache.filled(newest)
        if root is None:
            cache = rows.cache.open(context, pool, prefix=filled, live=1, mask=1)
            final, _, cache = model(context.rows.newest[:, None], newest[:, None], cache)
            pool, root = cache.pool, final[:, 0]

        open_cache = functools.partial(rows.cache.open, context, prefix=filled + 1)
        tree, pool = grow_with_model(self.shape, context, model, pool, root, open_cache)
        return tree, memory.replace(rows=rows.replace(cache=rows.cache.with_pool(pool)))

    def _compress(
        self, context: Context, cache: BudgetCache, pool: Pool, length: Int[Array, " B"], due: Bool[Array, " B"]
    ) -> BudgetCache:
        """One row at a time, so that only the rows whose prompt has just ended pay for it."""
        if context.rows.tokens.shape[1] <= self.budget:
            return cache
        model, observed = self.model or context.target, context.rows.window(length - snapkv.OBSERVED, snapkv.OBSERVED)

        def compress_next(done: Int[Array, ""], data: Array) -> Array:
            row = jnp.argmax(jnp.cumsum(due) > done)
            own, table = cache.replace(data=data[row, None]), context.table[row, None]
            own = snapkv.compress(
                own, for_row(model, row), pool, table, observed[row, None], length[row], context.backend
            )
            return lax.dynamic_update_slice_in_dim(data, own.data, row, axis=0)

        return cache.replace(data=lax.fori_loop(0, due.sum(), compress_next, cache.data))


def _slots(context: Context, chunk: Chunk) -> tuple[Int[Array, "B Q+1"], Bool[Array, "B Q+1"]]:
    """Those of a chunk in a full cache, and which of them are filled."""
    width = chunk.tokens.shape[1]
    return chunk.positions(width), context.active[:, None] & (jnp.arange(width) <= chunk.count[:, None])


def _addresses(context: Context, chunk: Chunk, pool: Pool) -> Int[Array, "B Q+1"]:
    return pool.locate(context.table, *_slots(context, chunk))


def _append(context: Context, rows: _Rows, chunk: Chunk, entries: Entries) -> _Rows:
    """The target's cache lacks the newest token, whose slot `propose` then overwrites."""
    return rows.replace(cache=rows.cache.append(entries, chunk.start, chunk.count, context.active))


def _stream(context: Context, rows: _Rows, chunk: Chunk, model: Target) -> tuple[_Rows, Entries]:
    """Run the chunk in the slots past those in use, and only then let it evict what it has attended to."""
    width = chunk.tokens.shape[1]
    wide, filled = rows.cache.widened(width), rows.cache.filled(chunk.start)
    cache = wide.open(context, wide.pool, prefix=filled, live=chunk.count + 1, mask=width)
    final, _, cache = model(chunk.tokens, chunk.positions(width), cache)
    wide = wide.with_pool(cache.pool)
    entries = wide.read(filled[:, None] + jnp.arange(width))
    appended = wide.append(entries, chunk.start, chunk.count, context.active).narrowed(like=rows.cache)
    return rows.replace(cache=appended, root=take(final, chunk.count)), entries


def _slide_sinks(context: Context, rows: _Rows, chunk: Chunk, entries: Entries, model: Target) -> _Rows:
    """Rotate the sinks to lie just before the window, so that a model meets no distance it was not trained for."""
    if rows.sink_entries is None:
        return rows
    cache = rows.cache
    slots = jnp.broadcast_to(jnp.arange(cache.sinks), rows.sink_entries.shape[:2])
    index = slots - chunk.start[:, None]
    # Rotating the cache's own keys again and again would add up their rounding errors.
    own = jnp.where(
        (index >= 0)[..., None, None, None, None], take(jnp.moveaxis(entries, 0, 2), index), rows.sink_entries
    )

    evicted = (chunk.start + chunk.count - cache.budget)[:, None]
    slid = jnp.stack([_rotated(own[:, :, :, 0], evicted, model), own[:, :, :, 1]], axis=3)
    live = jnp.broadcast_to(context.active[:, None] & (evicted > 0), slots.shape)
    return rows.replace(cache=cache.write(slots, live, jnp.moveaxis(slid, 2, 0)), sink_entries=own)


def _rotated(keys: Float[Array, "B Q layers Hkv D"], by: Int[Array, "B 1"], model: Target) -> Array:
    batch, count, _, _, head_dim = keys.shape
    ropes = [model.config.rope_of(layer) for layer in range(model.config.num_layers)]
    rotated = keys
    for rope in dict.fromkeys(ropes):
        turned = Rotation.by(by, rope, head_dim)(keys.reshape(batch, count, -1, head_dim))
        has_it = own_layers(stages_of(model), np.array([own == rope for own in ropes]))
        rotated = jnp.where(has_it[:, None, None], turned.reshape(keys.shape), rotated)
    return rotated
