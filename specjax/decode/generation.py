"""A whole generation as one pure function, for use inside your own `jax.jit`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from specjax.decode.controls.pipeline import Controls
from specjax.decode.data_parallel import on_own_rows
from specjax.decode.drafting.drafter import Drafter, Plain
from specjax.decode.loop import COMPILER_OPTIONS, prefill, run_rounds
from specjax.decode.rescore import rescore_all
from specjax.decode.rows import Counts, Rows, Status
from specjax.decode.sampling.accept import Rule, SharedNoise
from specjax.decode.sampling.logprobs import Logprobs, Scoring
from specjax.decode.sampling.sampler import Sampling
from specjax.decode.state import Pools, Speculator, State, pages_per_row
from specjax.decode.token_log import TokenLog
from specjax.errors import RequestError
from specjax.kernels.choice import Backend
from specjax.model.target import Target
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.pytree import Struct, static

_PREFILL_WIDTH = 512


class Generation(Struct):
    tokens: Int[Array, "B max_tokens"]  # the new tokens, with the stop token if one ended the row, then -1
    lengths: Int[Array, " B"]
    status: Int[Array, " B"]  # a `Status`: anything but STOP or LENGTH is a failure
    counts: Counts
    pools: Pools  # pass them to the next call
    backend: Backend = static()
    logprobs: Logprobs | None = None  # entry i is for `tokens[:, i]`
    prompt_logprobs: Logprobs | None = None  # entry i is for `prompts[:, i + 1]`
    logits: Float[Array, "B T+max_tokens-1 V"] | None = None  # entry i is for token i + 1 of prompt and output together


def create_pools(
    model: Target, drafter: Drafter | None, *, batch: int, max_length: int, page_size: int = PAGE_SIZE
) -> Pools:
    """Room for `batch` rows of `max_length` tokens each, prompt and output together."""
    drafter = drafter or Plain()
    num_pages = 1 + batch * pages_per_row(drafter, max_length, page_size)
    return Pools.create(model, drafter, num_pages, page_size, slots=batch)


def generate(
    model: Target,
    prompts: Int[Array, "B T"],
    prompt_lengths: Int[Array, " B"],
    *,
    max_tokens: int,
    drafter: Drafter | None = None,
    acceptance: Rule | None = None,
    sampling: Sampling | None = None,
    stop_tokens: ArrayLike | None = None,
    pools: Pools | None = None,
    backend: str = "auto",
    logprobs: int | None = None,
    logprobs_mode: str = "raw_logprobs",
    prompt_logprobs: int | None = None,
    return_logits: bool = False,
) -> Generation:
    """Continue prompts that are padded on the right, with no host callback or transfer on the way.

    By default decoding is plain and greedy, stops at the model's EOS ids, and makes pools of its own. `stop_tokens`
    is `[E]` or `[B, E]`. Traced values cannot raise, so a bad prompt shows in `Generation.status`. `logprobs` and
    `prompt_logprobs` ask for that many rivals beside each token. Entries past a row's tokens mean nothing.
    """
    _check_shapes(prompts, prompt_lengths, max_tokens, sampling)
    _check_scores(model, logprobs, logprobs_mode, prompt_logprobs)

    def run(prompts: Array, per_row: Any, shared: Any, pools: Pools | None) -> Generation:
        lengths, sampling, stops = per_row
        model, drafter, acceptance = shared
        options: dict[str, Any] = {
            "drafter": drafter,
            "acceptance": acceptance,
            "sampling": sampling,
            "stop_tokens": stops,
        }
        speculator, state = begin(
            model, prompts, lengths, max_tokens=max_tokens, pools=pools, backend=backend, **options
        )
        return _run(speculator, state, max_tokens, logprobs, logprobs_mode, prompt_logprobs, return_logits)

    per_row = prompt_lengths, sampling, _stops(model, stop_tokens, len(prompts))
    return on_own_rows(run, prompts, per_row, (model, drafter, acceptance), pools)


def _run(
    speculator: Speculator,
    state: State,
    max_tokens: int,
    logprobs: int | None,
    logprobs_mode: str,
    prompt_logprobs: int | None,
    return_logits: bool,
) -> Generation:
    batch, length = state.rows.tokens.shape
    width = length - max_tokens
    start = state.rows.lengths
    if logprobs is not None:
        everyone = jnp.ones(batch, bool)
        scoring = Scoring(everyone, everyone & (logprobs_mode == "processed_logprobs"), logprobs)
        rows = state.rows.replace(controls=Controls(everyone, scoring=scoring))
        state = state.replace(rows=rows, token_log=TokenLog.open(rows, max_tokens))
    state = run_rounds(speculator, prefill(speculator, state, min(width, _PREFILL_WIDTH)), max_rounds=max_tokens)

    rows = state.rows
    count = rows.lengths - start
    return Generation(
        tokens=jnp.where(jnp.arange(max_tokens) < count[:, None], rows.window(start, max_tokens), -1),
        lengths=count,
        status=rows.status,
        counts=rows.counts,
        pools=state.all_pools(),
        backend=speculator.backend,
        logprobs=state.token_log.logprobs if state.token_log else None,
        prompt_logprobs=None
        if prompt_logprobs is None
        else rescore_all(speculator, state, width - 1, prompt_logprobs)[1],
        logits=rescore_all(speculator, state, width + max_tokens - 1, 0)[0] if return_logits else None,
    )


# `generate`, compiled as it runs best: `pools` is updated in place, and on a GPU the loop never waits for the host.
jit_generate = jax.jit(
    generate,
    static_argnames=("max_tokens", "backend", "logprobs", "logprobs_mode", "prompt_logprobs", "return_logits"),
    donate_argnames="pools",
    compiler_options=COMPILER_OPTIONS,
)


def begin(
    model: Target,
    prompts: Int[Array, "B T"],
    prompt_lengths: Int[Array, " B"],
    *,
    max_tokens: int,
    drafter: Drafter | None = None,
    acceptance: Rule | None = None,
    sampling: Sampling | None = None,
    stop_tokens: ArrayLike | None = None,
    pools: Pools | None = None,
    backend: str = "auto",
) -> tuple[Speculator, State]:
    """The state that `generate` starts from."""
    _check_shapes(prompts, prompt_lengths, max_tokens, sampling)
    batch, width = prompts.shape
    drafter = drafter or Plain()
    pools = pools or create_pools(model, drafter, batch=batch, max_length=width + max_tokens)
    speculator = Speculator(model, drafter, pools.backend(backend, model), acceptance or SharedNoise())

    lengths = jnp.asarray(prompt_lengths, jnp.int32)
    rows = Rows.create(
        tokens=jnp.pad(jnp.asarray(prompts, jnp.int32), [(0, 0), (0, max_tokens)]),
        lengths=lengths,
        limits=jnp.minimum(lengths + max_tokens, model.config.max_positions),
        stop_tokens=_stops(model, stop_tokens, batch),
        sampling=sampling or Sampling.create(batch),
        priorities=jnp.arange(batch),
    )
    unknown = ((prompts < 0) | (prompts >= model.config.vocab_size)) & (jnp.arange(width) < lengths[:, None])
    bad = unknown.any(axis=1) | (lengths < 1) | (lengths > min(width, model.config.max_positions))

    return speculator, State.create(speculator, rows.mark(bad, Status.BAD_PROMPT), pools)


def _stops(model: Target, stop_tokens: ArrayLike | None, batch: int) -> Int[Array, "B E"]:
    stops = jnp.atleast_2d(jnp.asarray(model.config.eos_token_ids if stop_tokens is None else stop_tokens, jnp.int32))
    return stops if len(stops) == batch else jnp.broadcast_to(stops, (batch, stops.shape[1]))


def _check_shapes(prompts: Array, prompt_lengths: Array, max_tokens: int, sampling: Sampling | None) -> None:
    if prompts.ndim != 2 or 0 in prompts.shape or not jnp.issubdtype(prompts.dtype, jnp.integer):
        raise RequestError(
            f"prompts must be integers of shape [batch, width], not {prompts.dtype}{list(prompts.shape)}"
        )
    batch = len(prompts)
    if prompt_lengths.shape != (batch,):
        raise RequestError(f"prompt_lengths must have the shape [{batch}], not {list(prompt_lengths.shape)}")
    if sampling is not None and len(sampling.temperature) != batch:
        raise RequestError(f"sampling is for {len(sampling.temperature)} rows, and there are {batch} prompts")
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise RequestError(f"max_tokens must be a static integer of at least 1, not {max_tokens!r}")


def _check_scores(model: Target, logprobs: int | None, mode: str, prompt_logprobs: int | None) -> None:
    most = model.config.vocab_size
    for name, top in (("logprobs", logprobs), ("prompt_logprobs", prompt_logprobs)):
        if top is not None and (type(top) is not int or not 0 <= top <= most):
            raise RequestError(f"{name} must be None or a static integer from 0 to {most}, not {top!r}")
    if mode not in ("raw_logprobs", "processed_logprobs"):
        raise RequestError(f"logprobs_mode must be 'raw_logprobs' or 'processed_logprobs', not {mode!r}")
