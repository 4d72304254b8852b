"""Layers of experts with random weights, for the kernels' tests."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx

from specjax.kernels.device import device_profile
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.model.families.gpt_oss import ClampedGate
from specjax.model.layers.experts import Experts, Gated, MixtureOfExperts, ReluSquared
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.router import ExpertSizes, SigmoidRouter, SoftmaxRouter
from specjax.model.quantize import QuantizedLinear

ACTIVATIONS = {"silu": Gated(), "gelu": Gated("gelu_tanh"), "clamped": ClampedGate(1.7, 2.0), "relu": ReluSquared()}
ROUTERS = {
    "softmax": (SoftmaxRouter, {}),
    "biased": (SoftmaxRouter, {"bias": True}),
    "over all": (SoftmaxRouter, {"normalize": False, "logit_scale": 0.5}),
    "sigmoid": (SigmoidRouter, {"scale": 2.5}),
}


@dataclasses.dataclass(frozen=True)
class Case:
    hidden: int
    experts: int
    top_k: int
    width: int
    scheme: str | None = None
    group: int | None = None
    activation: str = "silu"
    router: str = "softmax"
    bias: bool = False
    zero_centered: bool = False
    dtype: str = "bfloat16"

    def layer(self, key):
        def create():
            sizes, rngs = ExpertSizes(self.experts, self.top_k, self.width), nnx.Rngs(0)
            router, options = ROUTERS[self.router]
            return MixtureOfExperts(
                RMSNorm(self.hidden, 0.05, self.dtype, zero_centered=self.zero_centered),
                router(self.hidden, sizes, self.dtype, rngs, **options),
                Experts(self.hidden, sizes, ACTIVATIONS[self.activation], self.dtype, rngs, bias=self.bias),
            )

        keys = iter(jax.random.split(key, 16))

        def draw(like):
            spread = 1 / math.sqrt(like.shape[1]) if like.ndim == 2 else 0.7
            return (spread * jax.random.normal(next(keys), like.shape)).astype(like.dtype)

        layer = jax.tree.map(draw, nnx.eval_shape(create))
        for name in ("up", "down") if self.scheme else ():
            linear = getattr(layer.experts, name)
            matrix = self._quantized(next(keys), *linear.weight.shape)
            setattr(layer.experts, name, QuantizedLinear(linear.spec, matrix, linear.bias[...] if self.bias else None))
        return layer

    def tokens(self, key, count):
        sizes = jnp.linspace(0.2, 2, count)[:, None]
        return (sizes * jax.random.normal(key, (1, count, self.hidden))).astype(self.dtype)

    def _quantized(self, key, rows, inputs):
        """Every code occurs, and scales differ from group to group."""
        keys = jax.random.split(key, 3)
        groups = (rows, inputs // (self.group or inputs))
        scales = jax.random.uniform(keys[0], groups, minval=0.3, maxval=1.7) / math.sqrt(inputs)
        codes = jax.random.bits(keys[1], (rows, inputs), jnp.uint8)
        match self.scheme:
            case "mxfp4":
                if device_profile().is_cpu:  # the kernel reads a half as a subnormal, which a CPU takes for zero
                    codes = jnp.where(codes & 7 == 1, 0, codes)
                return QuantizedMatrix.of(codes & 15, (jnp.log2(scales) + 126).astype(jnp.uint8), None)
            case "int4":
                zeros = jax.random.randint(keys[2], groups, 6, 10).astype(jnp.float32)
                return QuantizedMatrix.of(codes & 15, scales / 5, zeros)
            case "int8":
                return QuantizedMatrix.of(codes.view(jnp.int8), scales / 74, None)
        finite = jnp.where(codes & 127 == 127, 0, codes)
        return QuantizedMatrix.of(finite.view(jnp.float8_e4m3fn), scales / 100, None)
