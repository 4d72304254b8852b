"""Keep the nodes of a tree that pay for the experts that they wake. In a dense model nodes are nearly free."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.tree import Tree
from specjax.kernels.gather import take
from specjax.model.layers.experts import expert_bytes
from specjax.model.layers.router import Router
from specjax.model.target import Target
from specjax.pytree import size_of

# Neighbouring tokens favour the same experts: n nodes of one row wake as many as n to this power unrelated tokens.
_OVERLAP = 0.6
_THRESHOLDS = np.array([0, *2.0 ** np.arange(-8, 0, 0.5), 2], np.float32)


class ExpertCost(NamedTuple):
    """The bytes that a pass reads, leaving out the cache."""

    fixed: float
    experts: float  # if it woke them all
    share: float  # of the experts, that one token wakes

    @classmethod
    def of(cls, target: Target) -> Self | None:
        """None for a dense model."""
        modules = [module for _, module in nnx.iter_modules(target)]  # type: ignore[arg-type]
        router = next((module for module in modules if isinstance(module, Router)), None)
        if router is None:
            return None
        experts = expert_bytes(target)
        unread = 0 if target.head is None else size_of(target.embedding)
        return cls(float(size_of(target) - experts - unread), float(experts), router.top_k / router.linear.spec.outputs)

    def __call__(self, nodes: Int[Array, "... B"]) -> Float[Array, "..."]:
        tokens = jnp.sum(nodes**_OVERLAP, axis=-1)
        return self.fixed + self.experts * (1 - (1 - self.share) ** tokens)


def pruned(tree: Tree, running: Bool[Array, " B"], cost: ExpertCost) -> Tree:
    """The nodes above one chance, chosen for the whole batch so that it can expect the most tokens for a byte."""
    assert tree.chances is not None
    index = jnp.arange(tree.size)
    chances = take(tree.chances, tree.lineage()).min(axis=-1)  # a drafter's rounding may put a child above its parent
    kept = (index == 0) | ((index < tree.live[:, None]) & (chances >= _THRESHOLDS[:, None, None]))
    counted = kept & running[:, None]
    worth = jnp.sum(jnp.where(counted, chances, 0), axis=(1, 2)) / cost(counted.sum(axis=-1))
    return tree.only(kept[jnp.argmax(worth)])
