"""Low-rank adapters, in a fixed number of slots, of which each row of a batch uses one or none."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.kernels.choice import Backend
from specjax.model.config import LlamaConfig
from specjax.model.families.llama import Llama
from specjax.model.layers.block import Linear, RMSNorm
from specjax.model.parallel.sharding import Split
from specjax.model.quantize import replace_linear
from specjax.pytree import Struct, rebuilt

NO_ADAPTER = -1

# Each entry is a layer, a projection under PEFT's name such as "q_proj", its A, and its B with the scale folded in.
type Lora = Sequence[tuple[int, str, Float[np.ndarray, "r K"], Float[np.ndarray, "N r"]]]


@dataclasses.dataclass(frozen=True)
class Fused:
    """A `Linear` of a layer, and the projections that it joins."""

    inputs: int
    outputs: dict[str, int]


def fused_projections(config: LlamaConfig) -> dict[str, Fused]:
    hidden, wide = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    return {
        "attention.qkv": Fused(hidden, {"q_proj": queries, "k_proj": keys, "v_proj": keys}),
        "attention.out": Fused(queries, {"o_proj": hidden}),
        "mlp.gate_up": Fused(hidden, {"gate_proj": wide, "up_proj": wide}),
        "mlp.down": Fused(wide, {"down_proj": hidden}),
    }


class Adapters(Struct):
    """By the path in a layer. Projections that are fused have their ranks side by side, and zeros pad the rest."""

    down: dict[str, Float[Array, "layers slots R K"]]
    up: dict[str, Float[Array, "layers slots R N"]]

    @classmethod
    def of(cls, lora: Lora, split: Split, device: int, rank: int, dtype: DTypeLike) -> Self:
        """One slot, on the host, as that device holds it."""
        downs: dict[str, Any] = {}
        ups: dict[str, Any] = {}
        for path, fused in fused_projections(split.config).items():
            shape = split.config.num_layers, 1, rank * len(fused.outputs)
            down, up = (np.zeros((*shape, width), dtype) for width in (fused.inputs, sum(fused.outputs.values())))
            for layer, name, a, b in lora:
                if name in fused.outputs:
                    nth = list(fused.outputs).index(name)
                    ranks, first = slice(nth * rank, nth * rank + len(a)), sum(list(fused.outputs.values())[:nth])
                    down[layer, 0, ranks], up[layer, 0, ranks, first : first + len(b)] = a, b.T
            rows, columns = split.part(path, device)
            downs[path], ups[path] = down[..., columns], up[..., rows]
        return cls(downs, ups)

    def apply(self, model: Llama, chosen: Int[Array, " B"]) -> Llama:
        """A model over the same arrays, in which each row has the adapter in its slot."""
        model = rebuilt(model)
        for index, layer in enumerate(model.layers):
            for path in self.down:
                half, name = path.split(".")
                base = getattr(getattr(layer, half), name)
                replace_linear(layer, path, _Adapted(base, self.down[path][index], self.up[path][index], chosen))
        return model


def for_row(model: Llama, row: Int[Array, ""]) -> Llama:
    """The model for a batch of only that row."""
    model = rebuilt(model)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, _Adapted):
            module.chosen = module.chosen[row, None]
    return model


class _Adapted(Linear):
    """All slots are read as one wide adapter, and masked. At these ranks that is cheaper than gathering by row."""

    def __init__(self, base: Linear, down: Array, up: Array, chosen: Int[Array, " B"]) -> None:
        self.base, self.down, self.up, self.chosen = base, nnx.data(down), nnx.data(up), nnx.data(chosen)

    def __call__(
        self, x: Float[Array, "B Q K"], backend: Backend, *, norm: RMSNorm | None = None, **options: Any
    ) -> Float[Array, "B Q M"]:
        x = x if norm is None else norm(x)
        precision = jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
        low = jnp.einsum("bqk,srk->bqsr", x, self.down, precision=precision)
        low = jnp.where((self.chosen[:, None] == jnp.arange(len(self.down)))[:, None, :, None], low, 0)
        return self.base(x, backend, shift=jnp.einsum("bqsr,srn->bqn", low, self.up, precision=precision), **options)
