"""When "mosaic-sm80" is chosen, and that it lowers for each generation of cards within 99 KB of shared memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import decode
from specjax.decode.drafters.suffix import Suffix
from specjax.errors import ConfigError
from specjax.kernels import choice
from specjax.kernels.matmul.fused import matmul
from specjax.kernels.norm import Norm
from specjax.model.loading.config import config_from_json
from specjax.model.presets import all_presets
from specjax.model.quantize import quantize
from specjax.model.registry import abstract_model
from specjax.paged_attention.attention import attend
from specjax.paged_attention.masks import Order, View, causal
from specjax.paged_attention.pool import Pool
from tests import sm80
from tests.devices import pretend_device
from tests.kernels.test_sm80_matmul import abstract_weight
from tests.kernels.test_whole_programs import MORE, QUICK
from tests.parameters import named

WEIGHTS = dict(zip(sm80.CARDS, [("int4", 128), ("fp8", None), (None, None), (None, None), ("int8", None)], strict=True))


@pytest.mark.parametrize("card", sm80.CARDS)
def test_every_card_but_hopper_takes_these_kernels_for_16_bits(card, monkeypatch):
    pretend_device(monkeypatch, platform="gpu", **sm80.CARDS[card])
    kernels = "mosaic" if card == "H100" else sm80.BACKEND
    chosen = [choice.choose_backend("auto", dtype).backend for dtype in ("bfloat16", "float16", "float32")]
    assert chosen == [kernels, kernels, "xla"]
    assert choice.choose_backend(sm80.BACKEND, "bfloat16").backend == sm80.BACKEND


@pytest.mark.parametrize(
    ("capability", "dtype", "cause"), [((7, 5), "float16", "Ampere"), ((8, 0), "float32", "float16")]
)
def test_asking_for_them_in_vain_is_an_error(capability, dtype, cause, monkeypatch):
    pretend_device(monkeypatch, compute_capability=capability)
    with pytest.raises(ConfigError, match=f"'mosaic-sm80' back end cannot run here.*{cause}"):
        choice.choose_backend(sm80.BACKEND, dtype)


@pytest.mark.parametrize("card", sm80.CARDS)
def test_a_matmul_and_attention_lower(card, monkeypatch):
    def run(x, weight, scale):
        queries = matmul(x, weight, sm80.BACKEND, norm=Norm(scale, 1e-6)).reshape(1, 1, -1, 64)
        one = jnp.ones(1, jnp.int32)
        view = View(jnp.ones((1, 2), jnp.int32), one, one, causal(1, 1), Order.causal(one, 1))
        return attend(queries, Pool.create(1, 2, 8, 64, 64, x.dtype), 0, view, sm80.BACKEND)

    kind, group = WEIGHTS[card]
    arguments = np.ones((1, 2048), jnp.bfloat16), abstract_weight(kind, 2048, 2048, group), np.ones(2048, jnp.bfloat16)
    with sm80.lowering_for(card, monkeypatch) as modules:
        jax.jit(run).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert len(modules) == 4
    assert sum("mma.sync" in module and "cp.async.cg" in module for module in modules) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "case"),
    [pytest.param(card, QUICK["a tree"], id=card) for card in sm80.CARDS]
    + [pytest.param("L40S", *each.values, id=each.id) for each in named(MORE)],
)
def test_a_generation_lowers(card, case, monkeypatch):
    config = config_from_json(all_presets()[case.preset] | {"num_hidden_layers": case.layers})
    model = abstract_model(config, "bfloat16")
    model = (quantize(model, case.quantization) if case.quantization else model).configured(kv_dtype=case.kv_dtype)
    drafter = Suffix(length=min(case.nodes - 1, 16), nodes=case.nodes) if case.nodes > 1 else None

    def run(model, prompts, lengths):
        return decode.generate(model, prompts, lengths, max_tokens=1024, drafter=drafter, backend=sm80.BACKEND).tokens

    with sm80.lowering_for(card, monkeypatch) as modules:
        traced = jax.jit(run).trace(model, np.ones((case.rows, 128), np.int32), np.full(case.rows, 128, np.int32))
        traced.lower(lowering_platforms=("cuda",))
    assert all(any(name in module for module in modules) for name in ("matmul_sm80", "paged_attention_sm80"))
