"""The programs of beam search. Between them a search is one array of words, so that a call has few arguments."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.decode.beam import state as beam_state
from specjax.decode.beam.choice import BeamSettings
from specjax.decode.beam.search import run_steps
from specjax.decode.beam.state import Search
from specjax.decode.controls.grammar import FsmTable, Grammar
from specjax.decode.rows import Status
from specjax.decode.state import State
from specjax.engine.executor.dispatch import Flat, program
from specjax.engine.executor.transfer import SearchReport
from specjax.engine.requests.beams import Hypothesis
from specjax.engine.requests.request import Request
from specjax.pytree import from_words, to_words

type Words = Int[Array, " words"]

_FEWEST_PLACES = 4
PROGRAMS = ("begin_search", "search", "end_search")


def places_for(width: int) -> int:
    """Widths share programs, as batch sizes do."""
    return max(_FEWEST_PLACES, 1 << (width - 1).bit_length())


def encode(request: Request, slots: Sequence[int], blank: Search) -> np.ndarray:
    """A search as the host has it. `begin_search` adds its prompt and its pages."""
    search = request.search
    assert search is not None
    params = search.params
    places = len(blank.slots)
    start = len(request.prompt)

    def padded(values: Sequence[Any], fill: Any, dtype: Any) -> Any:
        return np.array([*values, *[fill] * (places - len(values))], dtype)

    def scores(hypotheses: Sequence[Hypothesis | None]) -> Any:
        return padded([each.score if each else -np.inf for each in hypotheses], -np.inf, np.float32)

    tokens: Any = blank.tokens.copy()
    outputs = [each.token_ids if each else [] for each in (*search.running, *[None] * (places - search.width))]
    for row, output in zip(tokens, outputs, strict=True):
        row[start : start + len(output)] = output
    progress = [Grammar.of_row(request.automaton, 0, start, output).progress for output in outputs]
    settings: dict[str, Any] = {
        "width": np.int32(search.width),
        "groups": np.int32(params.num_beam_groups),
        "max_tokens": np.int32(search.max_tokens),
        "length_penalty": np.float32(params.length_penalty),
        "diversity_penalty": np.float32(params.diversity_penalty),
        "stop_when_full": np.bool(params.early_stopping is True),
        "stop_when_sure": np.bool(params.early_stopping == "never"),
        "padding": np.int32(next(iter(request.stop_tokens), -1)),
    }
    beams = blank.beams.replace(
        running=blank.beams.running.replace(scores=scores(search.running)),
        ended=scores(search.ended),
        done=padded(search.done, True, bool),
    )
    return to_words(
        blank.replace(
            settings=BeamSettings(**settings),
            asks_host=np.bool(search.stop_strings is not None),
            status=np.int32(Status.RUNNING),
            tokens=tokens,
            length=np.int32(start + search.steps),
            progress=jax.tree.map(lambda *rows: np.concatenate(rows), *progress),
            slots=padded(slots, 0, np.int32),
            beams=beams,
        )
    )


@program("places", "vocab_size")
def begin_search(
    flat: Flat, state: State, slot: Int[Array, " 1"], words: Words, places: int, vocab_size: int
) -> tuple[State, Words]:
    state, search = beam_state.begin(state, slot[0], from_words(words, Search.blank(state, places, vocab_size)))
    return state, to_words(search)


@program("places", "vocab_size")
def search(
    flat: Flat,
    state: State,
    fsm_table: FsmTable,
    each: list[Words],
    plan: Int[Array, " 1+S"],
    stopped: Bool[Array, "S W K"],
    places: int,
    vocab_size: int,
) -> tuple[State, list[Words], SearchReport]:
    """`plan` is the most steps, and then each search's slot. One past the last is padding, whose words are ignored."""
    blank = Search.blank(state, places, vocab_size)
    slots = plan[1:]
    words = jnp.where((slots < len(state.rows.status))[:, None], jnp.stack(each), to_words(blank))
    searches = jax.vmap(lambda one: from_words(one, blank))(words)
    rows = state.select(jnp.repeat(slots, places)).rows
    speculator = flat.for_rows(rows).replace(fsm_table=fsm_table)
    state, searches, choices = run_steps(speculator, state, rows, searches, stopped, plan[0])
    report = SearchReport(choices, searches.status, searches.is_waiting, searches.candidates.tokens)
    return state, list(jax.vmap(to_words)(searches)), report


@program("places", "vocab_size")
def end_search(flat: Flat, state: State, words: Words, places: int, vocab_size: int) -> State:
    return beam_state.end(state, from_words(words, Search.blank(state, places, vocab_size)))
