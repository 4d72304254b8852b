"""Slow and obvious versions of what the decode loop computes."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from specjax.cache.recurrent import FromZeros
from specjax.pytree import Struct, static


class NoCache(Struct, FromZeros):
    window: int | None = static(default=None)
    sinks: int = static(default=0)
    backend = "xla"

    def for_layer(self, layer, window, sinks):
        return self.replace(window=window, sinks=sinks)

    def attend(self, layer, heads):
        queries, keys, values = heads.rotated()
        index = np.arange(queries.shape[1])
        near = None if self.window is None else (index[:, None] - index < self.window) | (index < self.sinks)
        bias = heads.distance_bias
        if bias is not None:
            bias = bias[None, :, np.clip(index[:, None] - index, 0, bias.shape[1] - 1)]
        mixed, log_total = jax.nn.dot_product_attention(
            queries, keys, values, bias, mask=near, scale=heads.scale, is_causal=True, return_residual=True
        )
        if heads.sink_logits is not None:
            mixed *= jax.nn.sigmoid(log_total - heads.sink_logits)[..., None]
        return mixed, self


@jax.jit
def logits_of(model, tokens):
    """One causal pass over whole sequences, with no pages."""
    with jax.default_matmul_precision("highest"):
        final, _, _ = model(tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), NoCache())
    return model.logits(final)


def shaped_probabilities(logits, temperature, top_k, top_p):
    probabilities = scipy.special.softmax(np.asarray(logits, np.float64) / temperature, axis=-1)
    for row in probabilities.reshape(-1, probabilities.shape[-1]):
        order = np.argsort(-row)
        if top_k:
            row[order[top_k:]] = 0
            row /= row.sum()
        if top_p < 1:
            row[order[np.cumsum(row[order]) - row[order] >= top_p]] = 0
            row /= row.sum()
    return probabilities
