"""A CUDA graph tests a loop's condition too early unless it launches a kernel; see `COMPILER_OPTIONS`.

No CPU run can show that, so this looks at the traced programs. At batch 1, `any` of a flag launches nothing either.
"""

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from specjax.decode import StaticTree
from specjax.decode.beam.state import Search
from specjax.decode.drafters.sparse import Sparse
from specjax.decode.state import Speculator
from specjax.engine.executor import beams, programs
from specjax.engine.executor.dispatch import Flat
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.pytree import to_words
from tests.engine.checks import one_table
from tests.tiny_models import tiny_model


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def conditions_compare(traced):
    loops = [
        each.params["cond_jaxpr"].jaxpr for each in equations(traced.jaxpr.jaxpr) if each.primitive.name == "while"
    ]
    return [
        any(each.primitive.name in ("lt", "le", "gt", "ge", "eq", "ne") for each in equations(loop)) for loop in loops
    ]


def test_the_check_can_fail():
    flag = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.any(), lambda x: ~x, x)).trace(np.ones(1, bool))
    assert conditions_compare(flag) == [False]


def test_every_loops_condition_compares_something():
    target, one = tiny_model(), np.zeros(1, np.int32)
    flat = Flat.of(Speculator(target, Sparse(StaticTree.chain(2), budget=64, selection="snapkv"), "xla"))
    state, _, fsm_table = programs.create.eval_shape(
        flat, RequestEncoder(192, 32, 1).blank(), one_table(target, 192, 1, 4), 8
    )
    blank = Search.blank(state, 4, 32)
    searching = [to_words(blank)], np.zeros(2, np.int32), blank.candidates.stops[None]
    for traced in (
        programs.burst.trace(flat, state, fsm_table, np.zeros(4, np.float32), False),
        programs.catch_up.trace(flat, state, one),
        beams.search.trace(flat, state, fsm_table, *searching, 4, 32),
    ):
        found = conditions_compare(traced)
        assert found and all(found)
