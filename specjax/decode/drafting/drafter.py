"""What a drafter is. The loop knows drafters only through this file."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.cache.paged import KVCache
from specjax.decode.drafting.guide import Guide
from specjax.decode.rows import Rows
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.tree import Tree
from specjax.kernels.choice import Backend
from specjax.model.target import Target
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct, static

_UNGUIDED = Guide()


class Memory(Struct):
    """What a drafter keeps between calls."""

    rows: Any = None  # any pytree whose arrays have the batch as their first axis
    pool: Pool | None = None  # indexed by the target's page table, so its pages come and go with the target's


class InPlace(Struct):
    """A base for a part of `Memory.rows` that is too large to rewrite in every round.

    The loop keeps it as the drafter returns it, so the drafter itself must leave the rows that are not active alone.
    """


class Chunk(Struct):
    """Consecutive tokens that the target has run: a piece of the prompt, or the path that a round accepted."""

    start: Int[Array, " B"]  # the position of the first
    count: Int[Array, " B"]  # how many of the Q places are filled; 0 for a prompt of one token
    tokens: Int[Array, "B Q+1"]  # one more than the target has run: `tokens[count]` is the token that follows
    states: Float[Array, "B Q taps H"]  # the target's states at the layers that `Drafter.taps` names

    def positions(self, width: int) -> Int[Array, "B width"]:
        return self.start[:, None] + jnp.arange(width)


class Context(Struct):
    """What a drafter may read."""

    target: Target
    target_cache: KVCache
    rows: Rows
    active: Bool[Array, " B"]  # the loop discards whatever is computed for the other rows
    backend: Backend = static()
    guide: Guide = _UNGUIDED  # shapes draft logits roughly as the rows' controls will shape the target's

    @property
    def table(self) -> Int[Array, "B P"]:
        """The page table that a drafter's pool is on."""
        return self.target_cache.tables[0]

    def noisy(
        self, logits: Logits, depth: Int[Array, "..."] | int, token_ids: Int[Array, " V"] | None = None
    ) -> Logits:
        """Draft logits for the nodes at `depth`, with the temperature and the noise that the target will use there."""
        sampling = self.rows.sampling
        positions = self.rows.lengths[:, None] - 1 + depth
        return sampling.noisy(sampling.tempered(logits), positions, token_ids)

    def cache(
        self,
        pool: Pool,
        *,
        prefix: Int[Array, " B"],
        live: Int[Array, " B"] | int,
        mask: UInt32[Array, "B Q W"] | int,
        offset: Int[Array, ""] | int = 0,
    ) -> PagedCache:
        """`PagedCache.extend` through the rows' page table. Rows that are not active write nothing."""
        live = jnp.where(self.active, live, 0)
        return PagedCache.extend(pool, self.table, self.backend, prefix=prefix, live=live, mask=mask, offset=offset)


class Drafter(Struct, abc.ABC):
    """An immutable pytree: weights are its leaves, and settings are `static()` fields.

    Only `size`, `depth` and `propose` are required. Whatever a drafter proposes, the text stays the same.
    """

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The nodes in each tree, the root included."""

    @property
    @abc.abstractmethod
    def depth(self) -> int:
        """The most drafts on one path."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's states that chunks should carry; see `Target.__call__`."""
        return ()

    @property
    def scratch_slots(self) -> int:
        """How many slots of its pool `propose` writes after the slot of the newest token."""
        return 0

    @property
    def replays_prefixes(self) -> bool:
        """Whether `prefill` must see the tokens of a cached prefix. Otherwise its pool's pages have to do.

        The target's states for those tokens are gone, so a drafter with taps cannot ask for that.
        """
        return not self.taps

    @property
    def guided(self) -> bool:
        """Whether it passes every draft through `Context.guide`. If not, a grammar's forced tokens are added."""
        return False

    def smaller(self) -> "Drafter | None":
        """A cheaper form that shares this one's memory, which the engine may use when speculation pays less."""
        return None

    def horizon(self, target: Target) -> int | None:
        """How many slots back it reads its own pool, or if it has none, the target's. None is all.

        Behind a target's sliding window, the other pages are freed.
        """
        return None if has_pool(self, target) else 0

    def create_memory(self, target: Target, batch: int) -> Any:
        """`Memory.rows` for rows that have just begun."""
        return None

    def create_pool(self, target: Target, num_pages: int, page_size: int) -> Pool | None:
        return None

    def prefill(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        """Take in the next chunk of each row. Slots up to `chunk.start + chunk.count` are reserved."""
        return memory

    @abc.abstractmethod
    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        """Draft from each row's newest token."""

    def commit(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        """Take in the path that the round accepted."""
        return self.prefill(context, memory, chunk)


def has_pool(drafter: Drafter, target: Target) -> bool:
    return jax.eval_shape(lambda: drafter.create_pool(target, 1, 1)) is not None


class Plain(Drafter):
    """No drafts at all."""

    size = 1
    depth = 0

    def propose(self, context: Context, memory: Memory) -> tuple[Tree, Memory]:
        return Tree.chain(context.rows.newest, context.rows.tokens[:, :0]), memory
