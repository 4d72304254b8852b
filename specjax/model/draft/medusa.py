"""Medusa's heads: from the target's final state at position t, head k predicts the token at t + k + 2."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.errors import DrafterError
from specjax.kernels.choice import Backend
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.model.config import ModelConfig
from specjax.model.layers.linear import Linear, output_head
from specjax.model.presets import fill_random
from specjax.model.target import Target

# What turns a head's state into logits: a matrix of its own, one that the heads share, or the target's.
type Output = Literal["own", "shared", "target"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MedusaConfig:
    hidden_size: int
    vocab_size: int | None  # the target's; heads that use the target's output need not know it
    num_heads: int = 5
    num_layers: int = 1
    bias: bool = True
    output: Output = "own"
    draft_vocab_size: int | None = None  # set if the outputs cover only some tokens
    logit_scale: float = 1.0
    choices: tuple[tuple[int, ...], ...] | None = None  # a tree that was fitted to these heads


class MedusaHead(nnx.Module):
    def __init__(self, config: MedusaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        self.layers = nnx.List(
            [Linear(width, width, dtype, rngs, split="replicated", bias=config.bias) for _ in range(config.num_layers)]
        )

    def __call__(self, x: Float[Array, "... H"], backend: Backend) -> Float[Array, "... H"]:
        for layer in self.layers:
            x = x + jax.nn.silu(layer(x, backend))
        return x


class MedusaHeads(nnx.Module):
    def __init__(self, config: MedusaConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = config
        self.heads = nnx.List([MedusaHead(config, dtype, rngs) for _ in range(config.num_heads)])
        outputs = {"own": config.num_heads, "shared": 1, "target": 0}[config.output]
        rows = config.draft_vocab_size or config.vocab_size or 0
        self.outputs = nnx.List([output_head(config.hidden_size, rows, dtype, rngs) for _ in range(outputs)])
        self.token_map = nnx.Variable(jnp.arange(rows)) if config.draft_vocab_size else None

    @property
    def token_ids(self) -> Int[Array, " V"] | None:
        """The target's id for each logit, if the vocabulary is reduced."""
        return None if self.token_map is None else self.token_map[...]

    def __call__(
        self, final: Float[Array, "... H"], target: Target, count: int, backend: Backend = "xla"
    ) -> Float[Array, "... count V"]:
        """The logits of the first `count` heads."""
        first = self.heads[0].layers[0].matrix()
        final = final if isinstance(first, QuantizedMatrix) else final.astype(first.dtype)
        states = jnp.stack([self.heads[k](final, backend) for k in range(count)], axis=-2)
        match self.config.output:
            case "own":
                each = [self.outputs[k](states[..., k, :], backend, dtype=jnp.float32) for k in range(count)]
                logits = jnp.stack(each, axis=-2)
            case "shared":
                logits = self.outputs[0](states, backend, dtype=jnp.float32)
            case "target":
                logits = target.logits(states.astype(target.dtype), backend)
        return logits * self.config.logit_scale

    def check_fits(self, target: ModelConfig) -> None:
        for name, own, theirs in [
            ("hidden size", self.config.hidden_size, target.hidden_size),
            ("vocabulary size", self.config.vocab_size, target.vocab_size),
        ]:
            if own not in (None, theirs):
                raise DrafterError(
                    f"These Medusa heads were made for a target whose {name} is {own}, and this one's is {theirs}; "
                    "use heads that were trained for it"
                )


def random_medusa(target: ModelConfig, dtype: DTypeLike, seed: int = 0) -> MedusaHeads:
    """Five heads of one layer, as published for Vicuna, with random weights."""
    config = MedusaConfig(hidden_size=target.hidden_size, vocab_size=target.vocab_size)
    return fill_random(nnx.eval_shape(lambda: MedusaHeads(config, dtype=dtype, rngs=nnx.Rngs(0))), seed)
