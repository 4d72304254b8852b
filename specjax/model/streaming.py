"""Layers whose matrices stay in the host's pinned memory, and are fetched for every pass.

An array's type says where it lies. So a model carries no setting for this, and one on the device compiles as ever.
"""

import collections
import dataclasses
import itertools
import math
from typing import Any, Self

import jax

from specjax.model.layers.linear import linears, replace_linear
from specjax.pytree import rebuilt, size_of

_LAYERS_IN_FLIGHT = 2  # one runs while the next arrives
_MEMORY_OVER_BUS = 50  # in speed, roughly


@dataclasses.dataclass(frozen=True)
class Budget:
    """Which of a model's weights are on the device. The first layers are, as far as the budget goes."""

    layers: tuple[int, ...]  # the bytes of each one's matrices
    others: int  # the bytes of all else, which is never streamed
    share: float  # of the way from the least that can run to the full size

    @classmethod
    def of(cls, matrices: dict[str, int], total: int, share: float) -> Self:
        """From the bytes of each `Linear`, by its path."""
        by_layer = collections.Counter[int]()
        for path, size in matrices.items():
            if (layer := layer_of(path)) is not None:
                by_layer[layer] += size
        layers = tuple(by_layer[layer] for layer in range(max(by_layer, default=-1) + 1))
        return cls(layers, total - sum(layers), share)

    @classmethod
    def of_model(cls, model: Any, share: float) -> Self:
        """It may be abstract."""
        return cls.of({path: size_of(linear) for path, linear in linears(model)}, size_of(model), share)

    @property
    def full(self) -> int:
        return self.others + sum(self.layers)

    @property
    def least(self) -> int:
        return min(self.others + _LAYERS_IN_FLIGHT * max(self.layers, default=0), self.full)

    @property
    def limit(self) -> int:
        return self.least + round(self.share * (self.full - self.least))

    @property
    def resident(self) -> int:
        """How many layers stay."""
        if self.limit == self.full:
            return len(self.layers)
        return sum(size <= self.limit - self.least for size in itertools.accumulate(self.layers))

    @property
    def on_host(self) -> int:
        return sum(self.layers[self.resident :])

    def share_within(self, free: int) -> float | None:
        """The largest, in hundredths, whose limit is at most this. None if there is none."""
        if free < self.least:
            return None
        return min(math.floor(100 * (free - self.least) / max(self.full - self.least, 1)) / 100, 1)

    def place[T](self, path: str, part: T) -> T:
        """A `Linear`, or one of its arrays."""
        layer = layer_of(path)
        return on_device(part) if layer is None or layer < self.resident else on_host(part)

    def placed[M](self, model: M) -> M:
        """A new module, with no copy of what is in its place already."""
        model = rebuilt(model)
        for path, linear in linears(model):
            replace_linear(model, path, self.place(path, linear))
        return jax.tree.map(lambda array: array if is_on_host(array) else on_device(array), model)


def layer_of(path: str) -> int | None:
    return int(path.split(".")[1]) if path.startswith("layers.") else None


def on_host[T](tree: T) -> T:
    return jax.device_put(tree, _memory("pinned_host"))


def on_device[T](tree: T) -> T:
    return jax.device_put(tree, _memory("device"))


def is_on_host(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.typeof(array).memory_space == jax.memory.Space.Host


def streamed_bytes(tree: Any) -> int:
    return size_of(list(filter(is_on_host, jax.tree.leaves(tree))))


def slowness(model: Any) -> float:
    """A guess at how many times as long a plain step takes as it would with all weights on the device."""
    return 1 + _MEMORY_OVER_BUS * streamed_bytes(model) / size_of(model)


def bytes_in_flight(model: Any) -> int:
    """What a pass holds on the device beside the weights that stay there."""
    streamed = {path: streamed_bytes(linear) for path, linear in linears(model)}
    return _LAYERS_IN_FLIGHT * max(Budget.of(streamed, 0, 0).layers, default=0)


def fetched[M, T](module: M, after: T) -> tuple[M, T]:
    """The module with its arrays on the device. Their copies start once `after` is computed, so use the one returned.

    Without that tie, XLA could start all layers' copies at once, or lift them out of the loop over rounds.
    """
    leaves, structure = jax.tree.flatten(module)
    away = {index: leaf for index, leaf in enumerate(leaves) if is_on_host(leaf)}
    if not away:
        return module, after
    away, after = jax.lax.optimization_barrier((away, after))
    for index, leaf in away.items():
        leaves[index] = jax.device_put(leaf, jax.memory.Space.Device)
    return jax.tree.unflatten(structure, leaves), after


def _memory(kind: str) -> jax.sharding.Sharding:
    return jax.sharding.make_single_device_sharding(jax.local_devices()[0], memory_kind=kind)
