"""Users' own logits processors and stopping criteria: pure functions of one sequence, mapped over every node."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.controls.base import Shaper, Stopper
from specjax.decode.controls.history import History
from specjax.decode.sampling.cutoffs import Logits
from specjax.errors import ConfigError
from specjax.pytree import Struct, static


class Seen(Struct):
    """One sequence, as plain decoding would have it at this point."""

    tokens: Int[Array, " T"]  # the prompt, the output so far, then -1
    length: Int[Array, ""]
    prompt_length: Int[Array, ""]
    args: Float[Array, " A"]  # the request's `processor_args`, then 0
    logits: Float[Array, " V"] | None = None  # for a criterion: the model's own, that the newest token was chosen from


type LogitsProcessor = Callable[[Float[Array, " V"], Seen], Float[Array, " V"]]
type StoppingCriterion = Callable[[Seen], Bool[Array, ""]]


class Processor(Shaper):
    args: Float[Array, "B A"]
    function: LogitsProcessor = static()

    def __call__(self, logits: Logits, history: History) -> Logits:
        result = jax.vmap(jax.vmap(self.function))(logits, _seen(history, self.args))
        return _checked(self.function, result, logits.shape, jnp.floating).astype(logits.dtype)


class Criterion(Stopper):
    args: Float[Array, "B A"]
    function: StoppingCriterion = static()

    def __call__(self, history: History) -> Bool[Array, "B N"]:
        result = jax.vmap(jax.vmap(self.function))(_seen(history, self.args))
        return _checked(self.function, result, history.depths.shape, jnp.bool_)


def _seen(history: History, args: Float[Array, "B A"]) -> Seen:
    nodes = history.depths.shape[1]
    prompt_lengths, args = (jnp.repeat(x[:, None], nodes, axis=1) for x in (history.prompt_lengths, args))
    return Seen(history.at(jnp.arange(history.tokens.shape[1])), history.lengths, prompt_lengths, args, history.logits)


def _checked(function: object, result: Any, shape: tuple[int, ...], kind: Any) -> Array:
    if not isinstance(result, Array) or result.shape != shape or not jnp.issubdtype(result.dtype, kind):
        found = f"{result.dtype}{list(result.shape[2:])}" if isinstance(result, Array) else type(result).__name__
        name = getattr(function, "__name__", function)
        raise ConfigError(f"{name} must return {kind.__name__}{list(shape[2:])}, not {found}")
    return result
