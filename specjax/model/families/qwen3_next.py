"""Qwen3-Next: the layers of Qwen3.5's mixtures, with the delta net's projections stored by key head."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.checkpoint.settings import Json, setting
from specjax.kernels.recurrent.tokens import Columns
from specjax.model.families.qwen3_5 import PUBLISHED, Qwen35Config
from specjax.model.families.qwen3_5_moe import Qwen35Moe, Qwen35MoeConfig, mixture_fields
from specjax.model.families.qwen3_moe import dense_layers
from specjax.model.layers.block import Hidden
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.mlp import MLP, FeedForward
from specjax.model.layers.recurrent import GatedDeltaNet

_FUSED = {"mixer.vectors": ("linear_attn.in_proj_qkvz",), "mixer.scalars": ("linear_attn.in_proj_ba",)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3NextConfig(Qwen35MoeConfig):
    dense_layers: tuple[int, ...]


class GroupedDeltaNet(GatedDeltaNet):
    """Each key head's outputs lie together, with those of the heads that share it."""

    def __init__(self, config: Qwen35Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        sizes = config.recurrent
        super().__init__(width, sizes, config.norm_eps, dtype, rngs)
        group = sizes.heads // sizes.key_heads
        self.vector_sizes = sizes.key_dim, sizes.key_dim, group * sizes.value_dim, group * sizes.value_dim
        self.scalar_sizes = group, group
        vectors = Part(sizes.keys.name, sizes.key_heads, sum(self.vector_sizes))
        scalars = Part(sizes.keys.name, sizes.key_heads, sum(self.scalar_sizes))
        self.vectors = Linear(width, [vectors], dtype, rngs, split="column")
        self.scalars = Linear(width, [scalars], dtype, rngs, split="column", quantization="int8")

    @property
    def projections(self) -> Sequence[Linear]:
        return self.vectors, self.scalars

    def columns(self, projected: Sequence[Hidden]) -> Sequence[Columns]:
        *convolved, gate = _ungrouped(projected[0], self.vector_sizes)
        scalars = _ungrouped(projected[1], self.scalar_sizes)
        pieces = [*convolved, gate, *scalars]
        whole = jnp.concatenate(pieces, axis=-1)  # so that XLA moves them all in one launch
        ends = list(itertools.accumulate(piece.shape[-1] for piece in pieces))
        return [Columns(whole, start) for start in (0, *ends[len(convolved) - 1 : -1])]


def _ungrouped(x: Float[Array, "B Q N"], sizes: Sequence[int]) -> list[Float[Array, "B Q _"]]:
    groups = x.reshape(*x.shape[:-1], -1, sum(sizes))
    pieces = jnp.split(groups, list(itertools.accumulate(sizes[:-1])), axis=-1)
    return [piece.reshape(*x.shape[:-1], -1) for piece in pieces]


class Qwen3Next(Qwen35Moe):
    architectures = ("Qwen3NextForCausalLM",)
    weight_map = Qwen35Moe.weight_map.with_block(_FUSED)
    presets: ClassVar[Mapping[str, Json]] = {
        "qwen3-next-80b-a3b": PUBLISHED | {"hidden_size": 2048, "num_hidden_layers": 48}
    }

    @classmethod
    def read_config(cls, settings: Json) -> Qwen3NextConfig:
        normalize = setting(settings, "norm_topk_prob", bool)
        return Qwen3NextConfig(
            **mixture_fields(settings), normalize_routing=normalize, dense_layers=dense_layers(settings)
        )

    @classmethod
    def create_mixer(cls, config: Qwen35Config, dtype: DTypeLike, rngs: nnx.Rngs) -> GatedDeltaNet:
        return GroupedDeltaNet(config, dtype, rngs)

    @classmethod
    def create_mlp(cls, config: Any, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> FeedForward:
        if index in config.dense_layers:
            return MLP(config, dtype, rngs)
        return super().create_mlp(config, index, dtype, rngs)
