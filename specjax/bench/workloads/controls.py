"""The sampling controls of a benchmark's rows. They are there, as in the engine, even when no row uses them."""

import functools

import jax
import numpy as np

from specjax.decode.controls.grammar import cells_of
from specjax.decode.controls.pipeline import Controls
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.requests.output import Output
from specjax.engine.requests.request import Request
from specjax.grammar import automaton as columns
from specjax.grammar.automaton import Automaton
from specjax.grammar.expressions import UNBOUNDED
from specjax.grammar.limits import MAX_ACTIONS

CONTROLS = (
    "Rows whose `controls` are `grammar` use a grammar alone, and the others that have them use all three penalties "
    "and logprobs with the top 5 as well. The grammar is a random automaton of 1,024 states and 1,024 token classes. "
    "It forces a token in every state, and a quarter of the tokens that it allows push or pop its stack."
)

_ALL = SamplingParams(repetition_penalty=1.1, presence_penalty=0.2, frequency_penalty=0.2, logprobs=5)
_STATES = _CLASSES = 1024
_ACTIONS = 64  # in each state


@functools.cache
def random_automaton(vocab_size: int) -> Automaton:
    """It never ends. What a mask costs does not depend on what it means.

    The first half of its states push a frame and go to the second half, which pop it.
    """
    random = np.random.default_rng(0)
    half = _STATES // 2
    first_of_own_half = np.arange(_STATES)[:, None] // half * half
    classes = random.integers(1, _CLASSES, size=vocab_size, dtype=np.int32)
    classes[0] = 0
    moves = MAX_ACTIONS + first_of_own_half + random.integers(half, size=(_STATES, _CLASSES))
    kinds = random.random((_STATES, _CLASSES))
    kinds[:, 0] = 1
    cells = np.select([kinds < 0.5, kinds < 0.625], [-1, random.integers(_ACTIONS, size=kinds.shape)], moves)

    states = np.zeros((_STATES, columns.STATE_WIDTH), np.int32)
    states[:, columns.CELLS] = np.arange(_STATES) * _CLASSES
    states[:, columns.LAST] = _CLASSES
    states[:, columns.ACTIONS] = np.arange(_STATES) * _ACTIONS
    states[:, columns.CLOSER] = columns.IN_ANSWER
    actions = np.zeros((_STATES * _ACTIONS, columns.ACTION_WIDTH), np.int32)
    actions[:, columns.HIGH] = UNBOUNDED
    pushes, _ = np.split(actions, 2)  # the others pop by exit 0, with a rest of class 0
    pushes[:, columns.EXIT] = -1
    pushes[:, columns.PUSHES] = 1
    pushes[:, columns.SITES] = random.integers(half, size=len(pushes))
    pushes[:, columns.TARGET] = half + random.integers(half, size=len(pushes))
    return Automaton(classes, states, cells.astype(np.int32).ravel(), actions, np.arange(half, dtype=np.int32))


def fsm_table_for(vocab_size: int) -> jax.Array:
    return jax.device_put(cells_of(random_automaton(vocab_size)), jax.devices()[0])


def controls_for(vocab_size: int, batch: int, *, used: bool | str) -> Controls:
    """`used` is true for all of them, or "grammar" for that alone."""
    params = _ALL if used is True else SamplingParams()
    automaton = random_automaton(vocab_size) if used else None
    request = Request(prompt=[], params=params, seed=0, limit=0, output=Output(params, (), None), automaton=automaton)
    row = RequestEncoder(max_model_len=1, vocab_size=vocab_size, num_eos=0).row(request, fsm_table_offset=0)
    return jax.tree.map(lambda x: np.repeat(x, batch, axis=0), row["controls"])
