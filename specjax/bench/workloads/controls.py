"""The sampling controls of a benchmark's rows. They are there, as in the engine, even when no row uses them."""

import jax
import numpy as np

from specjax.decode.controls.pipeline import Controls
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.requests.output import Output
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.buffer_allocator import cells_of
from specjax.grammar import Automaton

CONTROLS = (
    "Rows with `controls` use all three penalties, logprobs with the top 5, and a grammar. The grammar is a random "
    "automaton of 1,024 states and 1,024 token classes that forces a token in every state."
)

_ALL = SamplingParams(repetition_penalty=1.1, presence_penalty=0.2, frequency_penalty=0.2, logprobs=5)
_STATES = _CLASSES = 1024


def random_automaton(vocab_size: int) -> Automaton:
    """It never ends. What a mask costs does not depend on what it means."""
    random = np.random.default_rng(0)
    classes = random.integers(_CLASSES, size=vocab_size, dtype=np.int32)
    table = np.maximum(random.integers(-_STATES, _STATES, size=(_STATES, _CLASSES), dtype=np.int32), -1)
    table[:, classes[0]] = random.integers(_STATES, size=_STATES)
    return Automaton(classes, table, np.zeros(_STATES, np.int32))


def fsm_table_for(vocab_size: int) -> jax.Array:
    return jax.device_put(cells_of(random_automaton(vocab_size)), jax.devices()[0])


def controls_for(vocab_size: int, batch: int, *, used: bool) -> Controls:
    params, automaton = (_ALL, random_automaton(vocab_size)) if used else (SamplingParams(), None)
    request = Request(prompt=[], params=params, seed=0, limit=0, output=Output(params, (), None), automaton=automaton)
    row = RequestEncoder(max_model_len=1, vocab_size=vocab_size, num_eos=0).row(request, fsm_table_offset=0)
    return jax.tree.map(lambda x: np.repeat(x, batch, axis=0), row["controls"])
