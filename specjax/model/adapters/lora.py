"""Low-rank adapters, in a fixed number of slots, of which each row of a batch uses one or none."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.cache.stages import Stages
from specjax.kernels.choice import Backend
from specjax.kernels.matmul.fused import matmul
from specjax.model.layers.linear import Linear, LinearSpec, linears, replace_linear
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.router import Router
from specjax.model.parallel.placement import assign_slots, stage_of_path
from specjax.model.parallel.sharding import device_share
from specjax.model.registry import weight_map_of
from specjax.model.target import Target
from specjax.model.transformer import Transformer
from specjax.pytree import Struct, rebuilt, static

NO_ADAPTER = -1

# Each entry is a stored module, such as "layers.0.self_attn.q_proj", its A, and its B with the scale folded in.
type Lora = Sequence[tuple[str, Float[np.ndarray, "r K"], Float[np.ndarray, "N r"]]]


@dataclasses.dataclass(frozen=True)
class Adaptable:
    """A `Linear` of a block, and the outputs of each stored module that it joins."""

    spec: LinearSpec
    modules: dict[str, slice]

    def rows(self, rank: int) -> int:
        """Of a slot. A GPU sums 16 terms at a time, and an adapter must fall into the same sixteens in any slot."""
        return -(-rank * len(self.modules) // 16) * 16


def adaptable_layers(model: Target) -> dict[str, Adaptable]:
    """By their paths in a model that is not split. It may be abstract. Experts and their routers are left out."""
    weight_map = weight_map_of(model.config)
    routers = [module.linear for _, module in nnx.iter_modules(cast(nnx.Module, model)) if isinstance(module, Router)]
    found = {}
    for path, linear in linears(model):
        if not linear.spec.experts and linear not in routers and (names := weight_map.modules(path)):
            sizes = [part.size for part in linear.spec.parts] if len(names) > 1 else [linear.spec.outputs]
            runs = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
            found[path] = Adaptable(linear.spec, dict(zip(names, runs, strict=True)))
    return found


class Adapters(Struct):
    """By the path in the model. Modules that are fused have their ranks side by side, and zeros pad the rest."""

    down: dict[str, Float[Array, "slots R K"]]
    up: dict[str, Float[Array, "slots R N"]]
    aliases: tuple[tuple[str, str], ...] = static(default=())  # a path, and that of another stage whose entry it shares

    @classmethod
    def of(
        cls, lora: Lora, layers: dict[str, Adaptable], rank: int, dtype: DTypeLike, devices: int = 1, device: int = 0
    ) -> Self:
        """One slot, on the host, as that device holds it."""
        pairs = {module: (a, b) for module, a, b in lora}
        downs: dict[str, Any] = {}
        ups: dict[str, Any] = {}
        for path, layer in layers.items():
            down = np.zeros((1, layer.rows(rank), layer.spec.inputs), dtype)
            up = np.zeros((1, layer.rows(rank), layer.spec.outputs), dtype)
            for nth, (module, outputs) in enumerate(layer.modules.items()):
                if module in pairs:
                    a, b = pairs[module]
                    ranks = slice(nth * rank, nth * rank + len(a))
                    down[0, ranks] = a
                    up[0, ranks, outputs] = b.T
            rows, columns = device_share(layer.spec, devices, device)
            downs[path] = down[..., columns]
            ups[path] = up[..., rows]
        return cls(downs, ups)

    def under(self, prefix: str) -> Self:
        """Those for the part of the model whose paths start with this."""
        paths = {path.removeprefix(prefix): path for path in self.down if path.startswith(prefix)}
        return self.replace(
            down={own: self.down[path] for own, path in paths.items()},
            up={own: self.up[path] for own, path in paths.items()},
        )

    def of_stage(self, stages: Stages, stage: int) -> Self:
        """With only that stage's layers, under paths that are the same for every stage."""
        owners = {path: stage_of_path(stages, path) for path in self.down}
        # What lies outside the layers, as an encoder does, is on every stage at once, and can share with none.
        kinds = [path if owners[path] is None else (self.down[path].shape, self.up[path].shape) for path in owners]
        slots = assign_slots(zip(owners.values(), kinds, strict=True))
        firsts: dict[Any, str] = {}
        keys = {path: firsts.setdefault(slot, path) for path, slot in zip(owners, slots, strict=True)}
        own = {key: path for path, key in keys.items() if owners[path] in (stage, None)}
        down, up = ({key: each[own.get(key, key)] for key in firsts.values()} for each in (self.down, self.up))
        return self.replace(down=down, up=up, aliases=tuple((path, key) for path, key in keys.items() if path != key))

    def apply[M](self, model: M, chosen: Int[Array, " B"]) -> M:
        """A model over the same arrays, in which each row has the adapter in its slot."""
        model = rebuilt(model)
        aliases = dict(self.aliases)
        for path, base in linears(model):
            key = aliases.get(path, path)
            if key in self.down:
                replace_linear(model, path, _Adapted(base, self.down[key], self.up[key], chosen))
        return model


def for_row(model: Target, row: Int[Array, ""]) -> Target:
    """The model for a batch of only that row."""
    model = rebuilt(model)
    for _, module in linears(model):
        if isinstance(module, _Adapted):
            module.chosen = module.chosen[row, None]
    if isinstance(model, Transformer) and model.media is not None:
        return model.with_media(model.media.row(row))
    return model


class _Adapted(Linear):
    """All slots are read as one wide adapter, and masked. At these ranks that is cheaper than gathering by row."""

    def __init__(self, base: Linear, down: Array, up: Array, chosen: Int[Array, " B"]) -> None:
        self.spec = base.spec
        self.base = base
        self.down = nnx.data(down)
        self.up = nnx.data(up)
        self.chosen = nnx.data(chosen)

    def __call__(
        self, x: Float[Array, "B Q K"], backend: Backend, *, norm: RMSNorm | None = None, **options: Any
    ) -> Float[Array, "B Q M"]:
        x = x if norm is None else norm(x)
        slots, rank, _ = self.down.shape
        low = matmul(x, self.down.reshape(slots * rank, -1), "xla")
        low = jnp.where(self.chosen[:, None, None] == jnp.arange(slots * rank) // rank, low, 0)
        shift = matmul(low, self.up.reshape(slots * rank, -1).T, "xla")
        return self.base(x, backend, shift=shift, **options)
