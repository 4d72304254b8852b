"""One prompt's beam search, on a pool that the engine lends whole."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.cache.layout import CacheLayout
from specjax.decode.beam.choice import Beams, BeamSettings
from specjax.decode.beam.pages import pages_needed
from specjax.decode.beam.search import beam_search, prefill_prompt
from specjax.engine.executor.dispatch import Flat, program
from specjax.engine.params.beam import Beam, BeamSearchParams
from specjax.engine.setup.capacity import Capacity
from specjax.errors import GenerationError, RequestError
from specjax.kernels.device import device_profile
from specjax.model.row_media import RowMedia
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool
from specjax.text.tokenizer import Tokenizer

type Found = tuple[Beams, Bool[Array, ""]]  # and whether the logits were finite


@program("layout", "chunk", donate="pools")
def _prefill(
    flat: Flat,
    pools: tuple[Pool, ...],
    prompt: Int[Array, " T"],
    length: Int[Array, ""],
    media: RowMedia | None,
    layout: CacheLayout,
    chunk: int,
) -> tuple[Pool, ...]:
    speculator = flat.whole(media=media)
    return prefill_prompt(speculator.target, pools, layout, prompt, length, speculator.backend, chunk)


@program("layout", "chunk", donate="pools")
def _search(
    flat: Flat,
    pools: tuple[Pool, ...],
    prompt: Int[Array, " T"],
    length: Int[Array, ""],
    media: RowMedia | None,
    settings: BeamSettings,
    layout: CacheLayout,
    chunk: int,
) -> tuple[Beams, Bool[Array, ""], tuple[Pool, ...]]:
    speculator = flat.whole(media=media)
    return beam_search(speculator.target, pools, layout, prompt, length, settings, speculator.backend, chunk)


def check_fits(prompt_length: int, params: BeamSearchParams, capacity: Capacity, page_size: int = PAGE_SIZE) -> None:
    """Refuse a search that the context or the cache cannot hold."""
    if capacity.layout.recurrent:
        raise RequestError("Beam search does not run on a model with recurrent layers; draw samples with n instead")
    if prompt_length >= capacity.max_model_len:
        raise RequestError(
            f"The prompt has {prompt_length} tokens, and the context holds {capacity.max_model_len} with the beams; "
            "shorten it"
        )
    max_tokens = _max_tokens(prompt_length, params, capacity.max_model_len)
    for pages, window in zip(capacity.pages, capacity.layout.windows, strict=True):
        needed = pages_needed(params.beam_width, prompt_length, max_tokens, page_size, window, _chunk())
        if needed > pages:
            raise RequestError(
                f"{params.beam_width} beams of {max_tokens} tokens after a prompt of {prompt_length} need a cache of "
                f"{needed * page_size} tokens, and it holds {pages * page_size}. "
                f"Lower beam_width or max_tokens, or raise kv_cache_tokens{' and max_num_seqs' if window else ''}."
            )


def search(
    flat: Flat,
    pools: tuple[Pool, ...],
    prompt: list[int],
    params: BeamSearchParams,
    eos_ids: Sequence[int],
    capacity: Capacity,
    media: RowMedia | None = None,
) -> tuple[Found, tuple[Pool, ...]]:
    """`pools` are donated. The search must have passed `check_fits`."""
    max_tokens = _max_tokens(len(prompt), params, capacity.max_model_len)
    vocab_size = flat.whole().target.config.vocab_size
    settings = _settings(params, max_tokens, () if params.ignore_eos else eos_ids, vocab_size)
    padded = np.pad(np.array(prompt, np.int32), (0, capacity.max_model_len - len(prompt)))
    length = np.int32(len(prompt))
    pools = _prefill(flat, pools, padded, length, media, capacity.layout, _chunk())
    beams, finite, pools = _search(flat, pools, padded, length, media, settings, capacity.layout, _chunk())
    return jax.device_get((beams, finite)), pools


def results(
    searched: Found, prompt: list[int], params: BeamSearchParams, eos_ids: Sequence[int], tokenizer: Tokenizer | None
) -> list[Beam]:
    """Best first."""
    found, finite = searched
    if not finite:
        raise GenerationError(
            "The model gave NaN or infinite logits. Check its weights; if it runs in float16, try bfloat16 or float32."
        )

    beams = []
    for place in np.flatnonzero(np.isfinite(found.scores))[: params.n]:
        ids = found.tokens[place, : found.lengths[place]].tolist()
        stopped = ids[-1] in eos_ids and not params.ignore_eos
        beams.append(
            Beam(
                text=None if tokenizer is None else _text(tokenizer, prompt, ids[:-1] if stopped else ids),
                token_ids=ids,
                score=float(found.scores[place]),
                cumulative_logprob=float(found.logprobs[place]),
                finish_reason="stop" if stopped else "length",
            )
        )
    return beams


def _chunk() -> int:
    return device_profile().prefill_widths[1]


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
