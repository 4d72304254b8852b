"""The engine through the kernels of "mosaic-sm80", on any card from Ampere on."""

import pytest

from specjax.model.quantize import quantize
from tests import sm80
from tests.engine import test_same_bits as bits
from tests.gpu.test_drafters import check, rounded_model
from tests.parameters import named

pytestmark = sm80.ON_A_CARD

MIXES = {name: mix for name, mix in (bits.QUICK | bits.MORE).items() if not mix.family}


@pytest.mark.parametrize("text", ["model,depth=4,top_k=3", "eagle3,lookup=suffix", "dflash,tree_size=32"])
def test_each_token_is_the_targets_choice_or_within_rounding_of_it(text):
    check(text, rounded_model(), backend=sm80.BACKEND)


@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_with_packed_weights(scheme):
    check("self,quantization=int4,depth=3", quantize(rounded_model(), scheme), backend=sm80.BACKEND)


@pytest.mark.parametrize("mix", named(MIXES))
def test_a_request_has_the_same_bits_alone_and_in_a_crowd(mix, tmp_path):
    bits.check(mix, sm80.BACKEND, tmp_path)
