"""Counting the experts that a round reads, in a program of its own that is never timed."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.kernels.choice import Backend
from specjax.model.layers.experts import Experts, is_experts
from specjax.model.layers.router import Routing
from specjax.pytree import size_of

DISTINCT_EXPERTS = (
    "distinct_experts is the mean number of experts that a layer read in a pass, and limit_ms counts only those. "
    "A random router spreads its tokens more evenly than a trained one, and so reads more."
)


@dataclasses.dataclass(eq=False)
class Tally:
    passes: int = 0  # of one layer each
    experts: int = 0
    bytes: int = 0


def counted[T](tree: T, tally: Tally) -> T:
    """The networks over the same arrays, whose experts report to `tally` as they run."""
    return jax.tree.map(lambda node: _Counted(node, tally) if is_experts(node) else node, tree, is_leaf=is_experts)


class _Counted(nnx.Module):
    def __init__(self, experts: Experts, tally: Tally) -> None:
        self.experts = experts
        self.tally = tally

    def __call__(
        self, x: Float[Array, "... H"], routing: Routing, backend: Backend, **options: Any
    ) -> Float[Array, "... H"]:
        count = self.experts.up.spec.experts
        bytes_each = size_of(self.experts) // count
        tally = self.tally

        def note(distinct: Int[np.ndarray, ""]) -> None:
            tally.passes += 1
            tally.experts += int(distinct)
            tally.bytes += int(distinct) * bytes_each

        jax.debug.callback(note, (routing.experts.reshape(-1, 1) == jnp.arange(count)).any(axis=0).sum())
        return self.experts(x, routing, backend, **options)
