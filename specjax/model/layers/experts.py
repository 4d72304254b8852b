"""A mixture of experts: many small MLPs, of which a router picks a few for each token."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from specjax.cache.paged import GroupedCache
from specjax.cache.spec import Cache
from specjax.kernels.activations import Activation, activate
from specjax.kernels.choice import Backend
from specjax.kernels.experts.mixture import mix
from specjax.kernels.experts.parts import ExpertActivation, Pairing, Projection
from specjax.model.config import ModelConfig
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.mlp import FeedForward
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.router import ExpertSizes, Router, Routing, SoftmaxRouter
from specjax.model.parallel.mesh import AXIS, sum_over_devices
from specjax.pytree import size_of

_CHANNELS = "expert channels"


@dataclasses.dataclass(frozen=True)
class Gated:
    """`gate(first half) * second half`."""

    pairing: ClassVar[Pairing] = "halves"
    gate: Activation = "silu"

    def __call__(self, *outputs: Float[Array, "... width"]) -> Float[Array, "... width"]:
        first, second = outputs
        return activate(self.gate, first) * second


@dataclasses.dataclass(frozen=True)
class ReluSquared:
    pairing: ClassVar[Pairing] = "single"

    def __call__(self, *outputs: Float[Array, "... width"]) -> Float[Array, "... width"]:
        (x,) = outputs
        return jnp.square(jnp.maximum(x, 0))


class Experts(nnx.Module):
    """Each of its two matrices has the rows of one expert after those of another."""

    def __init__(
        self,
        inputs: int,
        sizes: ExpertSizes,
        activation: ExpertActivation,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        *,
        bias: bool = False,
    ) -> None:
        self.activation = activation
        part = Part(_CHANNELS, sizes.width, unit=2 if activation.pairing == "neighbours" else 1)
        parts = (part, part) if activation.pairing == "halves" else (part,)
        self.up = Linear(inputs, parts, dtype, rngs, split="column", bias=bias, experts=sizes.count)
        self.down = Linear(sizes.width, inputs, dtype, rngs, split="row", bias=bias, experts=sizes.count)

    def projections(self) -> tuple[Projection, Projection]:
        return _projection(self.up), _projection(self.down)

    @jax.named_scope("experts")
    def __call__(
        self,
        x: Float[Array, "... H"],
        routing: Routing,
        backend: Backend,
        *,
        residual: Float[Array, "... H"] | None = None,
    ) -> Float[Array, "... H"]:
        spec = self.down.spec
        chosen = routing.experts.reshape(-1, routing.experts.shape[-1])
        if spec.split == "expert":
            chosen = chosen - spec.experts * lax.axis_index(AXIS)
        if residual is not None and spec.devices > 1:
            residual = jnp.where(lax.axis_index(AXIS) == 0, residual, 0)  # the sum takes it once
        flat, added = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, residual))
        up, down = self.projections()
        weights = routing.weights.reshape(chosen.shape)
        y = mix(flat, chosen, weights, up, self.activation, down, added, backend).reshape(x.shape)
        return sum_over_devices(y) if spec.devices > 1 else y


class MixtureOfExperts(nnx.Module):
    """A `FeedForward`."""

    def __init__(self, norm: RMSNorm, router: Router, experts: Experts) -> None:
        self.norm = norm
        self.router = router
        self.experts = experts

    def __call__(
        self,
        x: Float[Array, "B Q H"],
        backend: Backend,
        *,
        residual: Float[Array, "B Q H"] | None = None,
        live: Bool[Array, "B Q"] | None = None,
    ) -> Float[Array, "B Q H"]:
        normed, routing = self.router(x, self.norm, backend, live)
        return self.experts(normed, routing, backend, residual=residual)


def feed_forward(
    mlp: FeedForward, x: Float[Array, "B Q H"], cache: Cache, *, residual: Float[Array, "B Q H"] | None = None
) -> Float[Array, "B Q H"]:
    """Calls it, and tells a mixture which tokens of a target's pass are padding."""
    if isinstance(mlp, MixtureOfExperts):
        return mlp(x, cache.backend, residual=residual, live=live_tokens(x, cache))
    return mlp(x, cache.backend, residual=residual)


def live_tokens(x: Float[Array, "B Q H"], cache: Cache) -> Bool[Array, "B Q"] | None:
    """None if the cache does not tell."""
    if not isinstance(cache, GroupedCache) or not cache.groups:
        return None
    return jnp.arange(x.shape[1]) < cache.groups[0].view.extent[:, None]


def is_experts(node: object) -> bool:
    return isinstance(node, Experts)


def expert_bytes(tree: Any) -> int:
    """Of all the experts in a pytree of networks."""
    return size_of([node for node in jax.tree.leaves(tree, is_leaf=is_experts) if is_experts(node)])


def gated_mixture(
    config: ModelConfig, sizes: ExpertSizes, dtype: DTypeLike, rngs: nnx.Rngs, *, normalize: bool = True
) -> MixtureOfExperts:
    """The usual kind: a softmax router, and experts like the config's gated MLP."""
    router = SoftmaxRouter(config.hidden_size, sizes, dtype, rngs, normalize=normalize)
    experts = Experts(config.hidden_size, sizes, Gated(config.activation), dtype, rngs)
    return MixtureOfExperts(config.create_norm(dtype), router, experts)


def _projection(linear: Linear) -> Projection:
    return Projection(linear.matrix(), None if linear.bias is None else linear.bias.get_value(), linear.spec.experts)
