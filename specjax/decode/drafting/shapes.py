"""The shapes that a drafter's tree can take.

A tree grows level by level. At each level `width` nodes are expanded, and each offers its `branching` best tokens.
A shape scores those candidates twice: for a place in the tree, and for being expanded next.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.decode.drafting.drafter import Drafter
from specjax.decode.tree import MAX_DEPTH, MAX_TREE_SIZE
from specjax.errors import DrafterError
from specjax.pytree import static

MAX_BRANCHING = 32

type Scores = Float[Array, "B width*branching"]


def check_range(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise DrafterError(f"{name} must be an integer from {low} to {high}, not {value!r}")


@dataclasses.dataclass(frozen=True)
class DynamicTree:
    """The `size` likeliest nodes by summed log-probability, expanding the `top_k` likeliest at each depth."""

    depth: int
    top_k: int
    size: int
    draws_in_order = False  # which draws stay in the tree depends on what was drawn

    def __post_init__(self) -> None:
        check_range("depth", self.depth, 1, MAX_DEPTH)
        check_range("top_k", self.top_k, 1, MAX_BRANCHING)
        name = f"At depth {self.depth} and top_k {self.top_k}, the tree size"
        check_range(name, self.size, self.depth + 1, self._most_nodes(self.depth, self.top_k))

    @classmethod
    def create(cls, depth: int, top_k: int, size: int | None = None) -> "DynamicTree":
        """With no size given, `top_k` nodes for each depth, up to 32 in all."""
        check_range("depth", depth, 1, MAX_DEPTH)
        check_range("top_k", top_k, 1, MAX_BRANCHING)
        return cls(depth, top_k, max(min(1 + depth * top_k, 32), depth + 1) if size is None else size)

    @staticmethod
    def _most_nodes(depth: int, top_k: int) -> int:
        return min(1 + top_k + (depth - 1) * top_k**2, MAX_TREE_SIZE)

    @property
    def width(self) -> int:
        return self.top_k

    @property
    def branching(self) -> int:
        return self.top_k

    def score(self, level: Int[Array, ""] | int, log_probs: Scores) -> tuple[Scores, Scores]:
        return log_probs, log_probs

    def halved(self) -> "DynamicTree":
        depth, top_k = (self.depth + 1) // 2, min(self.top_k, 4)
        return DynamicTree(depth, top_k, min(max(self.size // 3, depth + 1), self._most_nodes(depth, top_k)))


@dataclasses.dataclass(frozen=True)
class StaticTree:
    """Each choice is a path of ranks: (0, 2) is the third-best token under the best. The root is implied."""

    choices: tuple[tuple[int, ...], ...]

    def __init__(self, choices: Sequence[Sequence[int]]) -> None:
        try:
            paths = sorted({tuple(path) for path in choices}, key=lambda path: (len(path), path))
        except TypeError:
            raise DrafterError("choices must be a list of lists of ranks, such as [[0], [1], [0, 0]]") from None
        check_range("The number of choices", len(paths), 1, MAX_TREE_SIZE - 1)
        for path in paths:
            check_range("The length of a choice", len(path), 1, MAX_DEPTH)
            check_range(f"A rank in the choice {list(path)}", path[-1], 0, MAX_BRANCHING - 1)
            if path[:-1] and path[:-1] not in paths:
                raise DrafterError(f"The choice {list(path)} needs its parent {list(path[:-1])} in the list")
        object.__setattr__(self, "choices", tuple(paths))

    @classmethod
    def chain(cls, depth: int) -> "StaticTree":
        check_range("depth", depth, 1, MAX_DEPTH)
        return cls([(0,) * length for length in range(1, depth + 1)])

    @property
    def size(self) -> int:
        return len(self.choices) + 1

    @property
    def depth(self) -> int:
        return len(self.choices[-1])

    @property
    def width(self) -> int:
        return max(len(self._expanded(depth)) for depth in range(self.depth))

    @property
    def branching(self) -> int:
        return max(path[-1] for path in self.choices) + 1

    def score(self, level: Int[Array, ""] | int, log_probs: Scores) -> tuple[Scores, Scores]:
        keep, expand = (jnp.broadcast_to(jnp.asarray(table)[level], log_probs.shape) for table in self._tables)
        return keep, expand

    @property
    def draws_in_order(self) -> bool:
        """Whether each node's children have the ranks 0, 1, 2 and so on, with none left out."""
        return all(path[-1] == 0 or (*path[:-1], path[-1] - 1) in self.choices for path in self.choices)

    def halved(self) -> "StaticTree":
        """The paths that stray least from the best tokens. A parent never strays more than its child."""
        depth = (self.depth + 1) // 2
        shallow = sorted((path for path in self.choices if len(path) <= depth), key=lambda path: sum(path) + len(path))
        return StaticTree(shallow[: max(self.size // 3, depth)])

    def _expanded(self, depth: int) -> list[tuple[int, ...]]:
        return sorted({path[:-1] for path in self.choices if len(path) == depth + 1})

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Scores that fall with a node's place in the list, so that choosing the best gives the list's own order."""
        keep, expand = np.full((2, self.depth, self.width * self.branching), -np.inf, np.float32)
        for place, path in enumerate(self.choices):
            level = len(path) - 1
            candidate = self._expanded(level).index(path[:-1]) * self.branching + path[-1]
            keep[level, candidate] = -place
            if path in self._expanded(level + 1):
                expand[level, candidate] = -place
        return keep, expand


type TreeShape = DynamicTree | StaticTree


class ShapedDrafter(Drafter):
    """A drafter whose trees have one of the shapes above."""

    shape: TreeShape = static()

    @property
    def size(self) -> int:
        return self.shape.size

    @property
    def depth(self) -> int:
        return self.shape.depth

    def smaller(self) -> Self | None:
        shape = self.shape.halved()
        return self.replace(shape=shape) if shape.size < self.size else None
