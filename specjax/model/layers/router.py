"""Which experts each token goes to, and what each one's result counts for."""

import abc
import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax.checkpoint.settings import Json, setting
from specjax.errors import ConfigError
from specjax.kernels.choice import Backend
from specjax.kernels.experts.choice import choose_router
from specjax.kernels.experts.parts import RoutingRule
from specjax.kernels.invariant import logsumexp, settled, sum_in_order
from specjax.model.layers.linear import Float32Param, Linear
from specjax.model.layers.norm import RMSNorm

NO_EXPERT = -1

_MOST_EXPERTS = 10_000  # so that an absurd count is refused for what it is, and not by running out of memory


@dataclasses.dataclass(frozen=True)
class ExpertSizes:
    count: int
    top_k: int  # how many each token goes to
    width: int  # the channels inside one

    def __post_init__(self) -> None:
        if self.count > _MOST_EXPERTS:
            raise ConfigError(f"a layer has {self.count} experts, and the most is {_MOST_EXPERTS}")
        if not 0 < self.top_k <= self.count:
            raise ConfigError(f"a token cannot go to {self.top_k} of {self.count} experts")

    @classmethod
    def read(cls, settings: Json, width_key: str = "intermediate_size") -> Self:
        """From config.json. Releases of transformers differ in what they call the count."""
        count_key = "num_local_experts" if "num_local_experts" in settings else "num_experts"
        return cls(*(setting(settings, key, int) for key in (count_key, "num_experts_per_tok", width_key)))


class Routing(NamedTuple):
    experts: Int[Array, "... k"]  # the best first
    weights: Float[Array, "... k"]  # in float32


class Router(nnx.Module, abc.ABC):
    def __init__(self, inputs: int, sizes: ExpertSizes, dtype: DTypeLike, rngs: nnx.Rngs, *, bias: bool) -> None:
        self.top_k = sizes.top_k
        # A small error here changes which experts run, and the matrix is tiny.
        self.linear = Linear(inputs, sizes.count, dtype, rngs, split="replicated", bias=bias, quantization="never")

    @abc.abstractmethod
    def route(self, logits: Float[Array, "... E"]) -> Routing: ...

    @abc.abstractmethod
    def for_kernel(self) -> tuple[RoutingRule, Float[Array, " E"] | None]:
        """What `route` does, and what it adds to the scores before it ranks them."""

    @jax.named_scope("router")
    def __call__(
        self, x: Float[Array, "... H"], norm: RMSNorm, backend: Backend, live: Bool[Array, "..."] | None = None
    ) -> tuple[Float[Array, "... H"], Routing]:
        """The normed tokens too. Those that are not `live` go to no expert, so padding costs no weights."""
        if choose_router(backend, x.dtype, self.linear.weight.get_value()).backend == "mosaic":
            return self._by_kernel(x, norm, live)
        normed = norm(x)
        # The barriers keep XLA from computing any of this in another way for each step that reads it.
        logits = lax.optimization_barrier(self.linear(normed, backend, dtype=jnp.float32))
        experts, weights = lax.optimization_barrier(self.route(logits))
        return normed, Routing(experts if live is None else jnp.where(live[..., None], experts, NO_EXPERT), weights)

    def _by_kernel(
        self, x: Float[Array, "... H"], norm: RMSNorm, live: Bool[Array, "..."] | None
    ) -> tuple[Float[Array, "... H"], Routing]:
        from specjax.kernels.experts.sm90.route import route  # Pallas takes a second to import

        rule, correction = self.for_kernel()
        bias = None if self.linear.bias is None else self.linear.bias[...]
        flags = None if live is None else live.ravel().astype(jnp.int32)
        flat = x.reshape(-1, x.shape[-1])
        results = route(flat, norm.for_kernel(), self.linear.matrix(), bias, correction, flags, rule=rule)
        normed, experts, weights = (result.reshape(*x.shape[:-1], -1) for result in results)
        return normed, Routing(experts, weights)


class SoftmaxRouter(Router):
    """The softmax is over the chosen experts if it is to `normalize`, and otherwise over all."""

    def __init__(
        self,
        inputs: int,
        sizes: ExpertSizes,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        *,
        normalize: bool = True,
        bias: bool = False,
        logit_scale: float = 1.0,
    ) -> None:
        super().__init__(inputs, sizes, dtype, rngs, bias=bias)
        self.normalize = normalize
        self.logit_scale = logit_scale

    def for_kernel(self) -> tuple[RoutingRule, None]:
        return RoutingRule(self.top_k, "softmax", self.normalize, logit_scale=self.logit_scale), None

    def route(self, logits: Float[Array, "... E"]) -> Routing:
        if self.logit_scale != 1:
            logits = settled(logits * self.logit_scale)
        experts = largest(logits, self.top_k)
        chosen = jnp.take_along_axis(logits, experts, axis=-1, mode="clip")
        if self.normalize:
            return Routing(experts, _normalized(jnp.exp(chosen - chosen[..., :1])))
        return Routing(experts, jnp.exp(chosen - logsumexp(logits)))


class SigmoidRouter(Router):
    """Its `correction` evens out the experts' load: it counts in the choice, and not in the weights."""

    def __init__(
        self,
        inputs: int,
        sizes: ExpertSizes,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        *,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__(inputs, sizes, dtype, rngs, bias=False)
        self.correction = Float32Param(jnp.zeros(sizes.count, jnp.float32))
        self.normalize = normalize
        self.scale = scale

    def for_kernel(self) -> tuple[RoutingRule, Float[Array, " E"]]:
        return RoutingRule(self.top_k, "sigmoid", self.normalize, weight_scale=self.scale), self.correction[...]

    def route(self, logits: Float[Array, "... E"]) -> Routing:
        scores = settled(jax.nn.sigmoid(logits))
        experts = largest(scores + self.correction[...], self.top_k)
        chosen = jnp.take_along_axis(scores, experts, axis=-1, mode="clip")
        return Routing(experts, self.scale * (_normalized(chosen) if self.normalize else chosen))


def largest(scores: Float[Array, "... E"], count: int) -> Int[Array, "... count"]:
    """Distinct ids whatever the scores are, with ties going to the lower. `lax.top_k` may become a sort on a GPU."""
    left = jnp.nan_to_num(lax.stop_gradient(scores))
    found = []
    for _ in range(count):
        found.append(left.argmax(axis=-1, keepdims=True))
        left = jnp.where(jnp.arange(left.shape[-1]) == found[-1], -jnp.inf, left)
    return jnp.concatenate(found, axis=-1)


def _normalized(weights: Float[Array, "... k"]) -> Float[Array, "... k"]:
    total = sum_in_order(weights, axis=-1)[..., None]
    return settled(weights * (1 / jnp.where(total == 0, 1, total)))
