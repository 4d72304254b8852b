"""The attention of "mosaic-sm80", on the cases of the other back ends. Without a card it runs in the interpreter."""

import dataclasses

import jax
import numpy as np
import pytest

from specjax.paged_attention import reference
from specjax.paged_attention.attention import attend
from tests import sm80
from tests.devices import pretend_device
from tests.paged_attention import test_attention as cases
from tests.paged_attention import test_same_bits as bits
from tests.parameters import named

SMALL = cases.SMALL | cases.SEVENS | cases.coded(cases.SMALL)
BITS = bits.SMALL | bits.LARGE


def check(case, sinks=None):
    queries, pool, view = case.build()
    with sm80.running():
        out = np.asarray(attend(queries, pool, cases.LAYER, view, sm80.BACKEND, case.scale, sinks), np.float32)
    expected = np.asarray(jax.jit(reference.attend)(queries, pool, cases.LAYER, view, case.scale, sinks))
    error = np.linalg.norm(out - expected, axis=-1)
    assert np.all(error <= cases.TOLERANCE[case.dtype] * np.linalg.norm(expected, axis=-1) + 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", named(SMALL))
def test_small_cases_match_the_reference(case):
    check(case)


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        pytest.param("across a page's edge", ["step", "tree"]),
        pytest.param("across a page's edge", ["chunk", "tree", "trees"], marks=pytest.mark.slow),
        pytest.param("8-bit pages", ["step", "chunk", "tree", "trees"], marks=pytest.mark.slow),
        pytest.param("a window", ["step", "chunk", "tree", "trees"], marks=pytest.mark.slow),
    ],
)
def test_small_cases_have_the_same_bits(name, ways, monkeypatch):
    pretend_device(monkeypatch, sms=1)  # so that one row is spread over blocks, and two are not
    with sm80.running():
        dataclasses.replace(BITS[name], crowd=2).check(sm80.BACKEND, ways)


@sm80.ON_A_CARD
@pytest.mark.parametrize("case", named(SMALL | cases.WIDE | cases.LARGE | cases.coded(cases.WIDE | cases.LARGE)))
def test_attention_matches_the_reference_on_a_card(case):
    check(case)


@sm80.ON_A_CARD
@pytest.mark.parametrize("case", named(cases.WIDE | cases.SEVENS))
def test_sink_logits_match_the_reference_on_a_card(case):
    check(case, np.linspace(-4, 12, case.kv_heads * case.group, dtype=np.float32))


@sm80.ON_A_CARD
@pytest.mark.parametrize("case", named(BITS))
def test_a_query_has_the_same_bits_in_any_step(case):
    case.check(sm80.BACKEND)


@pytest.mark.gpu
@pytest.mark.parametrize("code", [None, "int8"])
def test_highest_pages_of_a_pool_past_32_bit_offsets(code):
    cases.test_highest_pages_of_a_pool_past_32_bit_offsets(sm80.BACKEND, code)
