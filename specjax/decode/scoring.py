"""The log-probabilities of whole texts, for training on what was generated."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from specjax.cache.none import NoCache
from specjax.cache.scratch import ScratchCache
from specjax.cache.spec import ModelCache
from specjax.decode.data_parallel import on_own_rows
from specjax.decode.loop import COMPILER_OPTIONS
from specjax.errors import RequestError
from specjax.kernels.choice import Backend, choose_backend
from specjax.kernels.invariant import logsumexp
from specjax.model.target import Target

_LOGITS_AT_ONCE = 1024  # tokens


def token_logprobs(model: Target, tokens: ArrayLike, *, backend: str = "auto") -> Float[Array, "B T-1"]:
    """Entry i is the logprob of `tokens[:, i + 1]`. Pad on the right, and mask the entries of the padding.

    For a 16-bit model the values have the bits that decoding gave. The gradient is that of the same model in XLA, with
    no 8-bit pages. Under `jit` an id outside the vocabulary cannot raise, and gives NaN from there on.
    """
    ids = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    _check(model, ids)
    chosen = choose_backend(backend, model.dtype).backend
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((model, ids)))
    return _logprobs(chosen, model, ids) if is_traced else _compiled(chosen, model, ids)


def _check(model: Target, tokens: Any) -> None:
    config = model.config
    if tokens.ndim != 2 or not len(tokens) or tokens.shape[1] < 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise RequestError(
            f"tokens must be integers of shape [batch, 2 or more], not {tokens.dtype}{list(tokens.shape)}"
        )
    if tokens.shape[1] > config.max_positions:
        raise RequestError(f"There are {tokens.shape[1]} tokens, and the model has {config.max_positions} positions")
    if isinstance(tokens, jax.core.Tracer):
        return
    if not 0 <= tokens.min() <= tokens.max() < config.vocab_size:
        raise RequestError(f"tokens must be from 0 to {config.vocab_size - 1}; pad with any of those, such as 0")
    if config.infilling:
        config.infilling.check(np.asarray(tokens))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logprobs(backend: Backend, model: Target, tokens: Int[Array, "B T"]) -> Float[Array, "B T-1"]:
    def run(tokens: Array, _: None, model: Target, __: None) -> Array:
        return _forward(model, tokens, ScratchCache(model.cache_specs(), backend))

    return on_own_rows(run, tokens, None, model)


@_logprobs.defjvp
def _logprobs_jvp(backend: Backend, primals: tuple[Target, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    model, tokens = primals
    kind = jax.typeof(tokens)

    def plain(model: Target, tokens: Array) -> Array:
        return _forward(model, tokens, NoCache())

    if kind.sharding.mesh.explicit_axes:
        rows = NamedSharding(kind.sharding.mesh, PartitionSpec(kind.sharding.spec[0]))
        plain = jax.sharding.auto_axes(plain, out_sharding=rows)
    return _logprobs(backend, model, tokens), jax.jvp(lambda model: plain(model, tokens), (model,), tangents[:1])[1]


_compiled = jax.jit(_logprobs, static_argnums=0, compiler_options=COMPILER_OPTIONS)


def _forward(model: Target, tokens: Int[Array, "B T"], cache: ModelCache) -> Float[Array, "B T-1"]:
    batch, length = tokens.shape
    final = model(tokens[:, :-1], jnp.broadcast_to(jnp.arange(length - 1), (batch, length - 1)), cache)[0]

    @jax.checkpoint
    def score(part: tuple[Array, Array]) -> Array:
        logits = model.logits(part[0], cache.backend)
        return (jnp.take_along_axis(logits, part[1][..., None], axis=-1, mode="clip") - logsumexp(logits))[..., 0]

    def in_parts(x: Array) -> Array:
        width = min(max(_LOGITS_AT_ONCE // batch, 1), length - 1)
        padded = jnp.pad(x, [(0, 0), (0, -(length - 1) % width)] + [(0, 0)] * (x.ndim - 2))
        return padded.reshape(batch, -1, width, *x.shape[2:]).swapaxes(0, 1)

    scores = jax.lax.map(score, (in_parts(final), in_parts(tokens[:, 1:])))
    scores = scores.swapaxes(0, 1).reshape(batch, -1)[:, : length - 1]
    is_bad = jnp.cumsum((tokens < 0) | (tokens >= model.config.vocab_size), axis=1) > 0
    if infilling := model.config.infilling:
        is_bad |= ~infilling.has_blank(tokens)[:, None]
    return jnp.where(is_bad[:, 1:], jnp.nan, scores)
