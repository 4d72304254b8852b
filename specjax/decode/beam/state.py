"""What a search keeps on the device. Its prompt is an ordinary row, from which its beams fork."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.decode.beam.choice import Beams, BeamSettings, Candidates, Picks
from specjax.decode.controls.grammar import Progress
from specjax.decode.rows import Status
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.state import State
from specjax.paged_attention.pages import SPARE_PAGE
from specjax.pytree import Struct


class Search(Struct):
    """The shapes are those of one search. Those that run together are stacked."""

    settings: BeamSettings
    asks_host: Bool[Array, ""]  # before each choice, which candidates complete a stop string
    status: Int[Array, ""]
    tokens: Int[Array, "W T"]  # the prompt, then the beam
    length: Int[Array, ""]
    cached: Int[Array, ""]  # all but the newest, unless it is catching up after a preemption
    progress: Progress  # of each beam's grammar
    tables: tuple[Int[Array, "W P"], ...]
    slots: Int[Array, " W"]  # in the pool of recurrent states
    beams: Beams
    is_chosen: Bool[Array, ""]  # the running beams' latest tokens are not in `tokens` yet
    candidates: Candidates
    likeliest: Logprobs  # after each beam, beside those candidates
    is_waiting: Bool[Array, ""]  # they await the host's answer

    @classmethod
    def blank(cls, state: State, places: int, vocab_size: int) -> Self:
        """One that is over, as host arrays. It reads only the shapes of `state`."""
        controls = state.rows.controls
        assert controls and controls.grammar and controls.scoring

        def zeros(dtype: Any, *shape: int) -> Any:
            return np.zeros(shape, dtype)

        def for_each_place(array: Array) -> Any:
            return zeros(array.dtype, places, *array.shape[1:])

        count = candidate_count(state, places, vocab_size)
        kinds = np.int32, np.float32, np.float32, bool
        none = zeros(np.float32, places) - np.inf
        own: Any = np.arange(places, dtype=np.int32)
        picks = Picks(own, zeros(np.int32, places), zeros(np.float32, places), zeros(bool, places), none)
        one = zeros(np.int32) + np.int32(1)
        no = zeros(bool)
        top = places, 1, controls.scoring.top
        return cls(
            settings=BeamSettings(one, one, one, zeros(np.float32), zeros(np.float32), no, no, one),
            asks_host=no,
            status=zeros(np.int32),
            tokens=for_each_place(state.rows.tokens),
            length=one,
            cached=zeros(np.int32),
            progress=jax.tree.map(for_each_place, controls.grammar.progress),
            tables=tuple(for_each_place(pages.table) for pages in state.pages),
            slots=zeros(np.int32, places),
            beams=Beams(picks, picks, none, ~zeros(bool, places)),
            is_chosen=no,
            candidates=Candidates(*(zeros(kind, places, count) for kind in kinds)),
            likeliest=Logprobs(zeros(np.float32, places, 1), zeros(np.int32, *top), zeros(np.float32, *top)),
            is_waiting=no,
        )

    @property
    def can_step(self) -> Bool[Array, "..."]:
        return (self.status == Status.RUNNING) & ~self.is_waiting & ~self.beams.done.all(axis=-1)


def candidate_count(state: State, places: int, vocab_size: int) -> int:
    """Enough for one beam to fill its group, past the stop tokens and the tokens that earlier groups have taken."""
    return min(places + max(places, state.rows.stop_tokens.shape[1]), vocab_size)


def begin(state: State, slot: Int[Array, ""], search: Search) -> tuple[State, Search]:
    """Give a search the prompt that is cached in this slot.

    Its beams share the full pages. The first takes over the last page, and its first step copies that to the others'.
    """
    cached = state.rows.cached[slot]
    place = jnp.arange(len(search.slots))
    is_beam = place < search.settings.width
    all_pages = []
    tables = []
    for pages in state.pages:
        row = pages.table[slot]
        is_full = jnp.arange(len(row)) < cached // pages.page_size
        is_last = jnp.arange(len(row)) == cached // pages.page_size
        shared = jnp.where(is_beam[:, None] & is_full, row, SPARE_PAGE)
        one_each = pages.replace(table=jnp.full((len(place), 1), SPARE_PAGE, jnp.int32))
        one_each, _ = one_each.reserve((is_beam & (place > 0)).astype(jnp.int32), place)
        tables.append(jnp.where(is_last, one_each.table, shared).at[0].set(row))
        table = pages.table.at[slot].set(jnp.where(is_full, row, SPARE_PAGE))
        all_pages.append(pages.replace(table=table, allocator=one_each.allocator.retain(shared)))

    in_prompt = jnp.arange(search.tokens.shape[1]) <= cached
    running = search.beams.running.replace(parents=jnp.where(is_beam, 0, place))
    return state.replace(pages=tuple(all_pages)), search.replace(
        tokens=jnp.where(in_prompt, state.rows.tokens[slot], search.tokens),
        cached=cached,
        tables=tuple(tables),
        beams=search.beams.replace(running=running),
    )


def end(state: State, search: Search) -> State:
    """Let go of its beams' pages."""
    pairs = zip(state.pages, search.tables, strict=True)
    return state.replace(pages=tuple(pages.replace(allocator=pages.allocator.release(table)) for pages, table in pairs))
