"""The steps around the recurrence in plain XLA, for any device and dtype."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.gather import take
from specjax.kernels.invariant import mean_square, settled, stored
from specjax.kernels.recurrent.scan import Steps
from specjax.kernels.recurrent.tokens import LENGTH_EPS, Tokens

type Wide = Float[Array, "B Q heads size"]  # in float32


def prepare(
    tokens: Tokens, saved: Float[Array, "B W-1 C"], lineage: Int[Array, "B Q depth+1"] | None
) -> tuple[Steps, Wide | None]:
    """The steps of the recurrence, and what skips it."""
    spec = tokens.spec
    mixed = _convolved(tokens, saved, lineage)

    def heads(start: int, count: int, size: int) -> Wide:
        return mixed[..., start : start + count * size].reshape(*mixed.shape[:-1], count, size)

    queries = heads(tokens.starts.queries, spec.key_heads, spec.key_dim)
    keys = heads(tokens.starts.keys, spec.key_heads, spec.key_dim)
    values = heads(tokens.starts.values, spec.heads, spec.value_dim)
    skipped = None if tokens.skip is None else settled(_wide(tokens.skip)[:, None] * values)
    step_sizes = settled(jax.nn.softplus(_wide(tokens.step_sizes.first(spec.heads)) + _wide(tokens.step_bias)))
    step_sizes = jnp.clip(step_sizes, *tokens.step_limits)
    decays = jnp.exp(-settled(jnp.exp(_wide(tokens.log_rates)) * step_sizes))
    if tokens.strengths is None:
        return Steps(queries, keys, settled(step_sizes[..., None] * values), decays), skipped

    size = spec.key_dim
    queries = settled(unit_rms(queries, LENGTH_EPS / size) / size)
    keys = settled(unit_rms(keys, LENGTH_EPS / size) / size**0.5)
    strengths = settled(jax.nn.sigmoid(_wide(tokens.strengths.first(spec.heads))))
    return Steps(queries, keys, values, decays, strengths), skipped


def window_sources(lineage: Int[Array, "B Q depth+1"], kernel_size: int) -> Int[Array, "B Q W"]:
    """The nodes whose inputs each node's convolution takes, oldest first. The token before the root is -1."""
    back = jnp.arange(kernel_size)[::-1]
    depths = jnp.sum(lineage != 0, axis=-1, keepdims=True)
    ancestors = lineage.at[..., back].get(mode="clip")
    return jnp.where(back <= depths, ancestors, depths - back)


def unit_rms(x: Wide, eps: float) -> Wide:
    return settled(x * lax.rsqrt(mean_square(x) + eps))


def _convolved(
    tokens: Tokens, saved: Float[Array, "B W-1 C"], lineage: Int[Array, "B Q depth+1"] | None
) -> Float[Array, "B Q C"]:
    """After a SiLU. A product of two 16-bit numbers is exact, however it is then added."""
    size = tokens.spec.kernel_size
    inputs = stored(tokens.channels.first(tokens.spec.channels))
    known = jnp.concatenate([saved, inputs], axis=1)
    if lineage is None:
        windows = [known[:, start : start + inputs.shape[1]] for start in range(size)]
    else:
        windows = list(jnp.unstack(take(known, size - 1 + window_sources(lineage, size)), axis=2))
    mixed = sum(_wide(window) * _wide(tokens.taps[:, tap]) for tap, window in enumerate(windows))
    if tokens.bias is not None:
        mixed += _wide(tokens.bias)
    return settled(jax.nn.silu(mixed))


def _wide(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return x.astype(jnp.float32)
