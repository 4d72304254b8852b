"""New values for the target and its drafter, on this host or on all that share them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from specjax.decode.state import Speculator
from specjax.engine.executor.broadcast import from_first_host
from specjax.engine.setup.drafter_placement import DrafterPlacement
from specjax.engine.setup.drafters import DrafterLike, build_drafter, is_copy_of_target
from specjax.engine.setup.loaded_model import LoadedModel
from specjax.engine.setup.weights import NewWeights, cast
from specjax.errors import ConfigError
from specjax.model.layers.linear import linears, replace_linear
from specjax.model.parallel.mesh import is_stacked
from specjax.model.target import Target


@dataclasses.dataclass(frozen=True)
class Update:
    """Whole networks, which have yet to be placed. None keeps the old one."""

    target: Target | None
    drafter: nnx.Module | None

    @property
    def parts(self) -> tuple[bool, bool]:
        return self.target is not None, self.drafter is not None


class WeightUpdates:
    def __init__(self, model: LoadedModel, placement: DrafterPlacement, drafter: DrafterLike) -> None:
        """`drafter` is as the user described it."""
        self._model = model
        self._placement = placement
        self._copy_of_target = drafter if is_copy_of_target(drafter) else None

    def checked(self, weights: NewWeights | None, drafter: NewWeights | None) -> Update:
        """Every refusal comes here, before another host has heard of the update."""
        if weights is None and drafter is None:
            raise ConfigError("update_weights needs the target's new weights, or the drafter's")
        if drafter is not None and self._copy_of_target:
            raise ConfigError("This drafter is a quantized copy of the target, and follows the target's weights")
        arrays = [leaf for leaf in _leaves(weights) + _leaves(drafter) if isinstance(leaf, jax.Array)]
        if not all(array.is_fully_addressable for array in arrays):
            raise ConfigError("The new weights are spread over several hosts; gather them on this one first")
        if any(array.is_deleted() for array in arrays):
            raise ConfigError("The new weights have been deleted, as a training step that donates them does")
        return Update(
            None if weights is None else self._model.with_values(weights),
            None if drafter is None else self._placement.with_values(drafter),
        )

    def shared(self, parts: tuple[bool, bool], update: Update | None = None) -> Update:
        """Every host calls this at once, and only the first has the `update`. The others get it a matrix at a time."""
        has_target, has_drafter = parts
        update = update or Update(None, None)
        target = self._shared_target(update.target) if has_target else None
        if not has_drafter:
            return Update(target, None)
        shapes = self._placement.network_shapes()
        return Update(target, from_first_host(shapes, update.drafter))

    def applied(self, update: Update, speculator: Speculator) -> Speculator:
        target = speculator.target if update.target is None else self._model.placed(update.target)
        drafter = speculator.drafter
        if update.drafter is not None:
            drafter = self._placement.with_network(drafter, update.drafter)
        elif self._copy_of_target:
            drafter = self._placement.place(build_drafter(self._copy_of_target, target, None))
        return speculator.replace(target=target, drafter=drafter)

    def _shared_target(self, source: Target | None) -> Target:
        model = self._model
        assert model.placement is not None
        target = jax.eval_shape(lambda whole: model.reduced(cast(whole, whole.dtype)), model.abstract)
        given: dict[str, Any] = {} if source is None else dict(linears(source))
        for path, shapes in linears(target):
            placed = model.placement.linear(path, from_first_host(shapes, given.get(path)))
            replace_linear(target, path, jax.block_until_ready(placed))
        values = {} if source is None else dict(jax.tree.leaves_with_path(source))
        return jax.tree.map_with_path(
            lambda path, leaf: leaf if is_stacked(leaf) else from_first_host(leaf, values.get(path)), target
        )


def _leaves(weights: NewWeights | None) -> list[Any]:
    """A dict's keys may be of any kind, and so cannot be sorted as a pytree's are."""
    return jax.tree.leaves(list(weights.values()) if isinstance(weights, Mapping) else weights)
