"""Qwen3.5 with mixtures of experts. Beside the routed experts, a shared one takes every token."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from specjax.checkpoint.settings import Json, setting
from specjax.kernels.choice import Backend
from specjax.kernels.invariant import settled, stored
from specjax.model.families.qwen3_5 import PUBLISHED, Qwen35, Qwen35Config, hybrid_fields
from specjax.model.layers.block import Hidden
from specjax.model.layers.experts import Experts, Gated, MixtureOfExperts
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.mlp import FeedForward
from specjax.model.layers.router import ExpertSizes, SoftmaxRouter
from specjax.model.weight_map import EXPERT_WEIGHTS

_A3B = {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_hidden_layers": 40}
_SHARED = {
    "mlp.shared_gate_up": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    "mlp.shared_down": ("mlp.shared_expert.down_proj",),
    "mlp.shared_weight": ("mlp.shared_expert_gate",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(Qwen35Config):
    experts: ExpertSizes
    shared_width: int
    normalize_routing: bool = True


class SharedAndRouted(MixtureOfExperts):
    def __init__(self, config: Qwen35MoeConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        half = Part("MLP channels", config.shared_width)
        router = SoftmaxRouter(width, config.experts, dtype, rngs, normalize=config.normalize_routing)
        super().__init__(config.create_norm(dtype), router, Experts(width, config.experts, Gated(), dtype, rngs))
        self.shared_gate_up = Linear(width, (half, half), dtype, rngs, split="column", gate="silu")
        self.shared_down = Linear(half.size, width, dtype, rngs, split="row")
        self.shared_weight = Linear(width, 1, dtype, rngs, split="replicated", quantization="never")

    def __call__(
        self, x: Hidden, backend: Backend, *, residual: Hidden | None = None, live: Bool[Array, "B Q"] | None = None
    ) -> Hidden:
        normed, routing = self.router(x, self.norm, backend, live)
        weight = jax.nn.sigmoid(self.shared_weight(normed, backend, dtype=jnp.float32))
        shared = settled(weight * self.shared_down(self.shared_gate_up(normed, backend), backend))
        base = stored((shared if residual is None else shared + residual).astype(x.dtype))
        return self.experts(normed, routing, backend, residual=base)


def mixture_fields(settings: Json) -> dict[str, Any]:
    """Keywords for `Qwen35MoeConfig`."""
    shared_width = setting(settings, "shared_expert_intermediate_size", int)
    experts = ExpertSizes.read(settings, "moe_intermediate_size")
    used = shared_width + experts.top_k * experts.width  # by one token, which is what a drafter's MLP is sized by
    fields = hybrid_fields({**settings, "intermediate_size": setting(settings, "intermediate_size", int, used)})
    return fields | {"experts": experts, "shared_width": shared_width}


class Qwen35Moe(Qwen35):
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    weight_map = Qwen35.weight_map.with_block({**EXPERT_WEIGHTS.block, **_SHARED}, *EXPERT_WEIGHTS.spellings)
    presets: ClassVar[Mapping[str, Json]] = {"qwen3.5-35b-a3b": _A3B | PUBLISHED}

    @classmethod
    def read_config(cls, settings: Json) -> Qwen35MoeConfig:
        return Qwen35MoeConfig(**mixture_fields(settings))

    @classmethod
    def create_mlp(cls, config: Any, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> FeedForward:
        return SharedAndRouted(config, dtype, rngs)
