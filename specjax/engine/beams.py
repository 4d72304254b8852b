"""One prompt's beam search, on a pool that the engine lends whole."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specjax.decode.beam import beam_search, prefill_prompt
from specjax.decode.beam_choice import BeamSettings
from specjax.decode.beam_pages import pages_needed
from specjax.decode.loop import COMPILER_OPTIONS
from specjax.engine.beam_params import Beam, BeamSearchParams
from specjax.engine.tokenizer import Tokenizer
from specjax.errors import GenerationError, RequestError
from specjax.model.llama import Llama
from specjax.paged_attention.backend import Backend
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool

_program = functools.partial(jax.jit, donate_argnames="pool", compiler_options=COMPILER_OPTIONS)
_prefill = _program(prefill_prompt, static_argnames=("backend", "chunk"))
_search = _program(beam_search, static_argnames="backend")


def check_fits(
    prompt_length: int, params: BeamSearchParams, *, max_model_len: int, pages: int, page_size: int = PAGE_SIZE
) -> None:
    """Refuse a search that the context, or a pool of `pages` pages beside its spare one, cannot hold."""
    if prompt_length >= max_model_len:
        raise RequestError(
            f"The prompt has {prompt_length} tokens, and the context holds {max_model_len} with the beams; shorten it"
        )
    max_tokens = _max_tokens(prompt_length, params, max_model_len)
    if (needed := pages_needed(params.beam_width, prompt_length, max_tokens, page_size)) > pages:
        raise RequestError(
            f"{params.beam_width} beams of {max_tokens} tokens after a prompt of {prompt_length} need a cache of "
            f"{needed * page_size} tokens, and it holds {pages * page_size}. "
            "Lower beam_width or max_tokens, or raise kv_cache_tokens."
        )


def search(
    target: Llama,
    backend: Backend,
    pool: Pool,
    prompt: list[int],
    params: BeamSearchParams,
    *,
    eos_ids: Sequence[int],
    max_model_len: int,
    tokenizer: Tokenizer | None,
) -> tuple[list[Beam], Pool]:
    """The best beams, best first, and the successor of `pool`, which is donated unless `check_fits` refuses."""
    pages = pool.data.shape[1] - 1
    check_fits(len(prompt), params, max_model_len=max_model_len, pages=pages, page_size=pool.page_size)
    eos_ids = () if params.ignore_eos else eos_ids
    settings = _settings(params, _max_tokens(len(prompt), params, max_model_len), eos_ids, target.config.vocab_size)
    padded, length = np.pad(np.array(prompt, np.int32), (0, max_model_len - len(prompt))), np.int32(len(prompt))

    pool = _prefill(target, pool, padded, length, backend, chunk=32 if jax.default_backend() == "cpu" else 512)
    found, finite, pool = _search(target, pool, padded, length, settings, backend)
    found, finite = jax.device_get((found, finite))
    if not finite:
        raise GenerationError(
            "The model gave NaN or infinite logits. Check its weights; if it runs in float16, try bfloat16 or float32."
        )

    beams = []
    for place in np.flatnonzero(np.isfinite(found.scores))[: params.n]:
        ids = found.tokens[place, : found.lengths[place]].tolist()
        stopped = ids[-1] in eos_ids
        beams.append(
            Beam(
                text=None if tokenizer is None else _text(tokenizer, prompt, ids[:-1] if stopped else ids),
                token_ids=ids,
                score=float(found.scores[place]),
                cumulative_logprob=float(found.logprobs[place]),
                finish_reason="stop" if stopped else "length",
            )
        )
    return beams, pool


def _max_tokens(prompt_length: int, params: BeamSearchParams, max_model_len: int) -> int:
    return min(params.max_tokens, max_model_len - prompt_length)


def _settings(params: BeamSearchParams, max_tokens: int, eos_ids: Sequence[int], vocab_size: int) -> BeamSettings:
    arrays: dict[str, Any] = {
        "max_tokens": np.int32(max_tokens),
        "length_penalty": np.float32(params.length_penalty),
        "diversity_penalty": np.float32(params.diversity_penalty),
        "stop_when_full": np.bool(params.early_stopping is True),
        "stop_when_sure": np.bool(params.early_stopping == "never"),
        "is_eos": np.isin(np.arange(vocab_size), eos_ids),
        "padding": np.int32(eos_ids[0] if eos_ids else 0),  # with no EOS, no group is done before the others
    }
    return BeamSettings(**arrays, width=int(params.beam_width), groups=int(params.num_beam_groups))


def _text(tokenizer: Tokenizer, prompt: list[int], ids: list[int]) -> str:
    detokenizer = tokenizer.detokenizer(prompt)
    return detokenizer.push(ids) + detokenizer.flush()
