"""A target that can say only some of its tokens, and reads only their rows of the output head."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.errors import ConfigError
from specjax.kernels.choice import Backend
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.model.config import ModelConfig
from specjax.model.layers.linear import Linear, LinearSpec, Part
from specjax.model.parallel.mesh import gather_logits
from specjax.model.target import Target
from specjax.pytree import rebuilt


class ReducedHead(Linear):
    """Its logits have the whole vocabulary's width, with -inf for the tokens that it lacks.

    Split, each device has an equal share of the rows, and gives the logits of an equal share of the whole vocabulary.
    The tokens that are kept lie mostly in the first share, so the devices trade the few logits that there are.
    """

    def __init__(self, spec: LinearSpec, matrix: Weight, rows: Int[Array, " V"]) -> None:
        self.spec = dataclasses.replace(spec, parts=(Part("tokens", matrix.shape[0]),), quantization="int8")
        self.weight = nnx.Param(matrix)  # type: ignore[arg-type]
        self.bias = None
        self.rows = nnx.Variable(rows)  # each token's row, or one past the last

    def __call__(self, x: Float[Array, "... H"], backend: Backend, **options: Any) -> Float[Array, "... V"]:
        logits = super().__call__(x, backend, **options)
        if self.spec.devices > 1:
            logits = gather_logits(logits, self.spec.devices * self.spec.outputs)
        return logits.at[..., self.rows[...]].get(mode="fill", fill_value=-jnp.inf)

    def keep_tokens_of(self, device: int, kept: int) -> None:
        """For a share of a head that had `kept` rows. The last share is padded, so one past those is still a row."""
        rows = self.rows.get_value()
        absent = self.spec.devices * self.spec.outputs
        padded = jnp.pad(rows, (0, -len(rows) % self.spec.devices), constant_values=absent)
        own = padded.reshape(self.spec.devices, -1)[device]
        self.rows.set_value(jnp.where(own < kept, own, absent))


def reduce_vocabulary(model: Target, token_ids: Sequence[int]) -> Target:
    """A model over the same arrays whose head has only these tokens and the EOS. It still reads every token."""
    if isinstance(model.head, ReducedHead):
        raise ConfigError("This model's vocabulary is reduced already; apply the token map to the full model")
    reduced = rebuilt(model)
    reduced.head = nnx.data(reduce_head(model.output_head, model.config, token_ids))
    return reduced


def reduce_head(full: Linear, config: ModelConfig, token_ids: Sequence[int]) -> ReducedHead:
    vocab_size = config.vocab_size
    if bad := [token for token in token_ids if not 0 <= token < vocab_size]:
        raise ConfigError(f"The token map holds {bad[0]}, outside the model's vocabulary of 0 to {vocab_size - 1}")
    kept = np.unique([*token_ids, *(token for token in config.eos_token_ids if token < vocab_size)])
    rows = np.full(vocab_size, len(kept), np.int32)
    rows[kept] = np.arange(len(kept))
    return ReducedHead(full.spec, _chosen_rows(full.matrix(), kept), jnp.asarray(rows))


@jax.jit
def _chosen_rows(
    matrix: Float[Array, "V H"] | QuantizedMatrix, rows: Int[Array, " R"]
) -> Float[Array, "R H"] | QuantizedMatrix:
    return matrix.take(rows) if isinstance(matrix, QuantizedMatrix) else matrix[rows]
