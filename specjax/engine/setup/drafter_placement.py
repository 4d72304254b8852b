"""A drafter beside a target that is split. A small one is whole on every device, and a large one is split too.

Every stage of a pipeline has the same drafter, and drafts alike, so that no tree has to travel.
"""

from typing import Any

import jax
from flax import nnx

from specjax.decode.drafters.combined import Combined
from specjax.decode.drafters.dflash import DFlash
from specjax.decode.drafters.draft_model import DraftModel
from specjax.decode.drafters.eagle import Eagle
from specjax.decode.drafters.sparse import Sparse
from specjax.decode.drafting.drafter import Drafter
from specjax.engine.params.drafter_config import DrafterConfig
from specjax.engine.params.fields import is_integer
from specjax.engine.setup.weights import NewWeights, cast, snapshot, with_values
from specjax.errors import DrafterError
from specjax.model.layers.linear import linears
from specjax.model.parallel.mesh import AXIS, mesh_of, replicate
from specjax.model.parallel.sharding import can_split, shard
from specjax.model.target import Target
from specjax.pytree import size_of

# Each layer that is split has two sums over the devices. These take about as long as a GPU takes to read this much.
_LARGE_LAYER_BYTES = 256 * 2**20


class DrafterPlacement:
    def __init__(self, drafter: Drafter, target: Target, spec: object) -> None:
        """The drafter is as it was built from `spec`."""
        self._mesh = mesh_of(target)
        self._name = type(drafter).__name__
        self._dtype = target.dtype
        self._vocab_size = target.config.vocab_size
        self._shapes = jax.eval_shape(lambda networks: networks, _networks(drafter))
        devices = self._mesh.shape[AXIS] if self._mesh else 1
        size = spec.tensor_parallel_size if isinstance(spec, DrafterConfig) else None
        if size is not None and not (is_integer(size) and size in (1, devices)):
            raise DrafterError(f"A drafter's tensor_parallel_size must be 1 or the target's, {devices}, not {size!r}")
        objection = None if devices == 1 else _objection(drafter, devices)
        if objection and size == devices:
            raise DrafterError(f"This drafter cannot be split over {devices} devices: {objection}")
        self._splits = devices > 1 and not objection and (size == devices if size else _is_large(self._shapes[0]))

    def place(self, drafter: Drafter) -> Drafter:
        if self._splits:
            drafter = jax.tree.map(self._split, drafter, is_leaf=_is_network)
        return replicate(self._mesh, drafter)

    def with_values(self, weights: NewWeights) -> nnx.Module:
        """The drafter's one network with other values, whole."""
        if (count := len(self._shapes)) != 1:
            raise DrafterError(f"The drafter {self._name} has {count} networks to update, and not one")
        return with_values(self._shapes[0], weights, self._dtype)

    def network_shapes(self) -> nnx.Module:
        """Those of what `with_values` gives."""
        return jax.eval_shape(lambda network: cast(network, self._dtype), self._shapes[0])

    def with_network(self, drafter: Drafter, network: nnx.Module) -> Drafter:
        network = snapshot(network)
        return self.place(jax.tree.map(lambda old: network if _is_network(old) else old, drafter, is_leaf=_is_network))

    def _split(self, network: Any) -> Any:
        """A vocabulary is split only if it is the target's, token for token and place for place."""
        assert self._mesh is not None
        is_the_targets = isinstance(network, Target) and network.config.vocab_size == self._vocab_size
        return shard(self._mesh, network, vocabulary=is_the_targets)


def _objection(drafter: Drafter, devices: int) -> str | None:
    inner = drafter.model if isinstance(drafter, Combined) else drafter
    networks = _networks(drafter)
    if type(inner) not in (DraftModel, Sparse, Eagle, DFlash) or len(networks) != 1:
        return "only a language model, an EAGLE or MTP head and a block drafter can"
    if mesh_of(networks):
        return "it is split already"
    return None if can_split(networks[0], devices) else "its heads or its width do not divide"


def _is_large(network: nnx.Module) -> bool:
    splittable = [linear for _, linear in linears(network) if linear.spec.split in ("column", "row")]
    sums = sum(linear.spec.split == "row" for linear in splittable)
    return size_of(splittable) >= _LARGE_LAYER_BYTES * sums / 2


def _is_network(part: object) -> bool:
    return isinstance(part, nnx.Module)


def _networks(drafter: Drafter) -> list[nnx.Module]:
    return [part for part in jax.tree.leaves(drafter, is_leaf=_is_network) if _is_network(part)]
