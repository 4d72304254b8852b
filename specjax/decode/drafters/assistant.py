"""Gemma 4's assistant, which drafts from the target's own cache."""

import functools
from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.cache.spec import attention_specs
from specjax.cache.stages import Stages
from specjax.decode.drafting import grow
from specjax.decode.drafting.drafter import Chunk, Context, Memory
from specjax.decode.sampling.vocabulary import Vocabulary
from specjax.decode.tree import Tree
from specjax.errors import DrafterError
from specjax.kernels.choice import Backend
from specjax.kernels.gather import take
from specjax.model.draft.assistant import AssistantNetwork
from specjax.model.layers.block import Hidden
from specjax.model.parallel.mesh import AXIS
from specjax.model.parallel.pipeline import from_stage
from specjax.model.parallel.sharding import devices_per_layer
from specjax.model.target import FINAL_STATE, Target
from specjax.paged_attention.attention import PagedCache, attend
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.masks import View
from specjax.paged_attention.pool import Pool
from specjax.paged_attention.windows import since
from specjax.pytree import Struct, static


class Assistant(grow.GrowingDrafter):
    """It remembers the state from which the target chose the newest token, and nothing else.

    Every step stands at the newest token's position and sees the cached tokens, but no draft. So a node depends on its
    ancestors only through its parent's state, and a tree needs no mask.
    """

    network: AssistantNetwork

    @property
    def taps(self) -> tuple[int, ...]:
        return (FINAL_STATE,)

    @property
    def scratch_slots(self) -> int:
        return 0

    def horizon(self, target: Target) -> int:
        """Layers with no window are on a table that frees nothing, so only the others count."""
        specs = attention_specs(target.cache_specs())
        sights = zip(self.network.config.sources(target.config), self._windows(target), strict=True)
        return max((window + 1 for source, window in sights if window and specs[source].window), default=0)

    def create_memory(self, target: Target, batch: int) -> Float[Array, "B H"]:
        self.network.config.sources(target.config)
        heads = self.network.config.layers.num_heads
        if heads % (devices := devices_per_layer(target)):
            raise DrafterError(f"The assistant's {heads} query heads do not divide among {devices} devices")
        return jnp.zeros((batch, target.config.hidden_size), target.dtype)

    def prefill(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        return Memory(jnp.where(chunk.count[:, None] > 0, take(chunk.states[:, :, 0], chunk.count - 1), memory.rows))

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        def step(parents: Hidden, tokens: Int[Array, "B K"], _: Array, unused: PagedCache) -> tuple[Hidden, PagedCache]:
            return self.run(context, tokens, self.network.widen(parents, context.backend)), unused

        tree, _ = grow.grow(
            self.shape,
            context,
            Pool.create(0, 1, 1, 1, 1, context.target.dtype),  # of no layers
            root=self.run(context, context.rows.newest[:, None], memory.rows[:, None])[:, 0],
            logits=functools.partial(self.network.logits, backend=context.backend),
            step=step,
            open_cache=functools.partial(context.cache, prefix=context.rows.cached),
            vocabulary=Vocabulary(),
        )
        return tree, memory

    def run(self, context: Context, tokens: Int[Array, "B K"], states: Float[Array, "B K H"]) -> Hidden:
        """One step for K nodes, each with its token and the state before it, at the target's width."""
        target = context.target
        sights = zip(self.network.config.sources(target.config), self._windows(target), strict=True)
        caches = [_TargetLayer.of(context, source, window, tokens.shape[1]) for source, window in sights]
        return self.network(target.embed(tokens), states, context.rows.cached[:, None], caches)

    def _windows(self, target: Target) -> list[int | None]:
        """For each layer its own, unless the target was given a narrower one."""
        config = self.network.config
        specs = attention_specs(target.cache_specs())
        trained = config.layers.windows or (None,) * config.layers.num_layers
        pairs = zip(trained, config.sources(target.config), strict=True)
        return [min(filter(None, (window, specs[source].window)), default=None) for window, source in pairs]


class _TargetLayer(Struct):
    """A cache that shows the entries of one of the target's layers, and takes no new ones."""

    pool: Pool
    view: View
    layer: int = static()
    index: int = static()  # in the pool
    stages: Stages = static()
    devices: int = static()
    backend: Backend = static()

    @classmethod
    def of(cls, context: Context, layer: int, window: int | None, queries: int) -> Self:
        """As in transformers, a window reaches that far back from the last cached token, and so shows one more."""
        cache = context.target_cache
        group, index = cache.layout.find(layer)
        pool = cache.pools[group]
        cached = jnp.where(context.active, context.rows.cached, 0)
        last = jnp.maximum(cached - 1, 0)
        mask = jnp.ones((len(cached), queries, 1), jnp.uint32)
        view = View(cache.tables[cache.layout.groups[group].table], last, cached - last, mask)
        if window is not None:
            view = since(view, last[:, None] - window, window, context.target.config.sinks, pool.page_size)
        return cls(pool, view, layer, index, cache.layout.stages, devices_per_layer(context.target), context.backend)

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]:
        queries = heads.rotated()[0]
        if self.devices > 1:  # each has the whole drafter, but only some of the target's key heads
            by_device = queries.reshape(*queries.shape[:2], self.devices, -1, queries.shape[-1])
            queries = jnp.take(by_device, lax.axis_index(AXIS), axis=2, mode="clip")
        mixed = attend(queries, self.pool, self.index, self.view, self.backend, heads.scale)
        mixed = from_stage(self.stages, self.layer, mixed)
        return lax.all_gather(mixed, AXIS, axis=2, tiled=True) if self.devices > 1 else mixed, self
