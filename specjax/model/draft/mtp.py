"""A model's own MTP head: EAGLE-1 with a norm on each input, and with layers of the model's own kind."""

import dataclasses
from collections.abc import Collection

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.cache.spec import Cache
from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.quantized.published import with_quantized_tensors
from specjax.errors import DrafterError
from specjax.kernels.choice import Backend
from specjax.model.config import ModelConfig
from specjax.model.draft.eagle import EagleConfig, EagleHead
from specjax.model.families.llama import LlamaConfig
from specjax.model.layers.block import Hidden
from specjax.model.layers.linear import Linear
from specjax.model.layers.rope import Rotation
from specjax.model.loading.experts import for_each_expert, with_stacked_experts
from specjax.model.loading.layout import Layout
from specjax.model.mtp_plan import PREFIX, HasMtp, MtpPlan
from specjax.model.presets import fill_random
from specjax.model.registry import family_of
from specjax.model.weight_map import Names


class MtpHead(EagleHead):
    """Every draft step runs the same layers, and hands the next its state after the final norm."""

    def __init__(self, target: ModelConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = target.hidden_size
        sizes = dataclasses.replace(LlamaConfig.sized_like(target, 1), rope=target.rope)
        config = EagleConfig(version=1, layers=sizes, target_hidden_size=width, final_norm=True, norm_output=True)
        super().__init__(config, dtype, rngs)
        self.plan = mtp_plan(target)
        self.token_norm = target.create_norm(dtype)
        self.state_norm = target.create_norm(dtype)
        self.join = Linear(2 * width, width, dtype, rngs, split="replicated")
        create = family_of(target.model_type).create_block
        layers = self.plan.layers
        self.layers = nnx.List([create(layers, index, dtype, rngs) for index in range(layers.num_layers)])
        self.norm = target.create_norm(dtype)

    @property
    def dtype(self) -> jnp.dtype:
        return self.token_norm.weight.dtype

    def project(self, taps: Float[Array, "B Q 1 H"], backend: Backend) -> Hidden:
        return taps[:, :, 0].astype(self.dtype)

    def _first_layer[C: Cache](
        self, states: Hidden, embedded: Hidden, rotation: Rotation, cache: C
    ) -> tuple[Hidden, C]:
        both = jnp.concatenate([self.token_norm(embedded), self.state_norm(states)], axis=-1)
        states = self.join(both, cache.backend)
        for layer in self.layers:
            states, cache = layer(states, rotation, cache, 0)
        return states, cache


def mtp_plan(target: ModelConfig) -> MtpPlan:
    family = family_of(target.model_type)
    if not issubclass(family, HasMtp):
        raise DrafterError(f"A {target.model_type} model has no MTP head; use another drafter, such as suffix")
    return family.mtp_plan(target)


def mtp_names(head: MtpHead, tensors: Collection[str]) -> Names:
    plan = head.plan
    modules = ("token_norm", "state_norm", "join", "norm")
    names: dict[str, tuple[str, ...]] = {f"{own}.weight": (f"{PREFIX}{getattr(plan, own)}.weight",) for own in modules}
    weight_map = family_of(plan.layers.model_type).weight_map
    for index in range(len(head.layers)):
        names |= weight_map.block_names(f"layers.{index}.", f"{PREFIX}layers.{index}.", tensors)
    return names


def mtp_layout(checkpoint: Checkpoint, target: ModelConfig, dtype: DTypeLike) -> Layout[MtpHead]:
    head = _abstract(target, dtype)
    stored = with_quantized_tensors(checkpoint).tensors
    own = {name: tensor for name, tensor in stored.items() if name.startswith(PREFIX)}
    if not own:
        raise DrafterError(
            f"{checkpoint.name} was saved without its MTP head. Name a checkpoint that has it, "
            "as in mtp,checkpoint=OWNER/NAME"
        )
    names = for_each_expert(head, mtp_names(head, own))
    tensors = with_stacked_experts(head, names, own, transposed=False)
    return Layout(dataclasses.replace(checkpoint, tensors=tensors), head, names)


def random_mtp(target: ModelConfig, dtype: DTypeLike, seed: int = 0) -> MtpHead:
    """For benchmarks."""
    return fill_random(_abstract(target, dtype), seed)


def _abstract(target: ModelConfig, dtype: DTypeLike) -> MtpHead:
    return nnx.eval_shape(lambda: MtpHead(target, dtype, nnx.Rngs(0)))
