"""The matmul of "mosaic-sm80", on the cases of the other back ends. Without a card it runs in the interpreter."""

import itertools

import jax
import jax.numpy as jnp
import pytest

from specjax.kernels.matmul.quantized import CODE_DTYPES, QuantizedMatrix
from specjax.kernels.matmul.sm80 import plan as planning
from tests import sm80
from tests.devices import pretend_device
from tests.kernels import test_matmul as dense
from tests.kernels import test_quantized_matmul as quantized
from tests.kernels import test_same_bits as bits
from tests.parameters import named

SMALL = quantized.RARER | quantized.FUSED | dense.FUSED | {"many tokens by codes": quantized.RARER["many tokens"]}
QUICK = {name: SMALL.pop(name) for name in ("int4, an odd number of spans", "int8 logits", "residual, odd tokens")}
FULL_SIZE = dense.FULL_SIZE | quantized.FULL_SIZE


@pytest.mark.parametrize("case", named(QUICK) + named(SMALL, pytest.mark.slow))
def test_small_products_match_the_reference(case):
    with sm80.running():
        case.check(sm80.BACKEND)


@pytest.mark.slow
@pytest.mark.parametrize("case", named({name: bits.SMALL[name] for name in ("int4",)}))
def test_segments_side_by_side_and_in_turn_give_the_same_bits(case):
    with sm80.running():
        bits.check(case, sm80.BACKEND, (70, 1))


@sm80.ON_A_CARD
@pytest.mark.parametrize("case", named(QUICK | SMALL | FULL_SIZE))
def test_products_match_the_reference_on_a_card(case):
    case.check(sm80.BACKEND)


@sm80.ON_A_CARD
@pytest.mark.parametrize("case", named(bits.SMALL | bits.LARGE))
def test_a_token_has_the_same_bits_among_any_number(case):
    bits.check(case, sm80.BACKEND, (1100, 1, 13, 32, 64, 70))


def abstract_weight(kind, rows, inputs, group):
    if kind is None:
        return jax.ShapeDtypeStruct((rows, inputs), jnp.bfloat16)
    scales = jax.ShapeDtypeStruct((rows, inputs // (group or inputs)), jnp.float32)
    codes = jax.ShapeDtypeStruct((rows, inputs), CODE_DTYPES[kind])
    return jax.eval_shape(QuantizedMatrix.of, codes, scales, scales if kind == "int4" else None)


@pytest.mark.parametrize("card", ["A100", "RTX 5090"])
def test_every_product_has_a_plan_within_99_kb_whose_segments_follow_the_weight(card, monkeypatch):
    pretend_device(monkeypatch, **sm80.CARDS[card])
    forms = [(None, None), ("int8", None), ("fp8", 32), ("int4", 32)]
    shapes = [(64, 64), (576, 1536), (4096, 14336), (14336, 4096), (128256, 4096)]
    for (kind, group), (outputs, inputs), halves in itertools.product(forms, shapes, (1, 2)):
        weight = abstract_weight(kind, outputs * halves, inputs, group)
        plans = [planning.choose(tokens, weight, halves) for tokens in (1, 17, 64, 65)]
        assert len({plan.segments for plan in plans}) == 1
        for plan in plans:
            assert planning.shared_bytes(plan, weight, halves) < 99 * 1024
            assert inputs % (plan.segments * plan.depth) == 0 and plan.band <= outputs and plan.stages >= 2
