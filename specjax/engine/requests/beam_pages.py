"""The pages that a beam search can come to hold, and whether the cache has that many."""

import bisect

from specjax.cache.layout import Window
from specjax.decode.beam.search import MOST_STEPS
from specjax.engine.params.beam import BeamSearchParams
from specjax.engine.setup.capacity import Capacity
from specjax.errors import RequestError
from specjax.paged_attention.pages import PAGE_SIZE, pages_for


def own_pages(width: int, prompt_length: int, steps: int, window: Window | None) -> int:
    """If no two beams shared any. A beam's newest token is never in the cache."""
    columns = pages_for(prompt_length - 1 + steps, PAGE_SIZE) - (prompt_length - 1) // PAGE_SIZE
    return width * (columns if window is None else min(columns, window.most_pages(MOST_STEPS, PAGE_SIZE)))


def prompt_pages(prompt_length: int, window: Window | None) -> int:
    """The full ones that a search keeps while its beams run."""
    cached = prompt_length - 1
    return cached // PAGE_SIZE - (0 if window is None else len(window.behind(cached, PAGE_SIZE)))


def tokens_that_fit(prompt_length: int, params: BeamSearchParams, capacity: Capacity) -> int:
    """The longest that a beam may grow. A search that could not run even alone is refused."""
    width = params.beam_width
    room = capacity.max_model_len - prompt_length
    if room < 1:
        raise RequestError(
            f"The prompt has {prompt_length} tokens, and the context holds {capacity.max_model_len} with the beams; "
            "shorten it"
        )
    if capacity.layout.recurrent and width > capacity.max_num_seqs:
        raise RequestError(
            f"With recurrent layers each beam takes a row's state, so beam_width must be at most max_num_seqs, "
            f"{capacity.max_num_seqs}, not {width}"
        )

    tokens = min(params.max_tokens or room, room)
    for pages, window in zip(capacity.pages, capacity.layout.windows, strict=True):

        def needed(steps: int, window: Window | None = window) -> int:
            return prompt_pages(prompt_length, window) + own_pages(width, prompt_length, steps, window)

        if params.max_tokens is None:
            fitting = bisect.bisect_right(range(1, tokens + 1), pages, key=needed)
            tokens = min(max(fitting, params.min_tokens, 1), tokens)
        if needed(tokens) > pages:
            raise RequestError(
                f"{width} beams of {tokens} tokens after a prompt of {prompt_length} need a cache of "
                f"{needed(tokens) * PAGE_SIZE} tokens, and it holds {pages * PAGE_SIZE}. "
                f"Lower beam_width or max_tokens, or raise kv_cache_tokens{' and max_num_seqs' if window else ''}."
            )
    return tokens
