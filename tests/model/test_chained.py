"""A layer that is run by its chains computes what its call does. Here each link is a matmul of its own."""

import jax
import pytest

from specjax import load_model
from specjax.model import transformer
from specjax.model.layers import chained
from tests.engine import test_encoder_decoder
from tests.model import test_families


@pytest.fixture
def chains_run(monkeypatch):
    """The number of links in each chain that was traced."""
    lengths = []
    multiply_chain = chained.multiply_chain

    def counted(x, stream, links, *rest):
        lengths.append(len(links))
        return multiply_chain(x, stream, links, *rest)

    monkeypatch.setattr(transformer, "run_layer", chained._run_layer)
    monkeypatch.setattr(chained, "_chains", lambda layer, x, backend: layer.chains())
    monkeypatch.setattr(chained, "_is_one_kernel", lambda *_: True)
    monkeypatch.setattr(chained, "multiply_chain", counted)
    jax.clear_caches()
    yield lengths
    jax.clear_caches()


@pytest.mark.parametrize(("name", "lengths"), [("whisper", {2, 3, 4}), ("bart", set())])
def test_cross_attention_matches_transformers(name, lengths, chains_run):
    test_encoder_decoder.assert_golden_logits(load_model(test_encoder_decoder.FOLDERS[name], "float32"), name)
    assert set(chains_run) == lengths


def test_a_decoder_matches_transformers(chains_run):
    test_families.assert_golden(load_model(test_families.FOLDERS["qwen3"], "float32"), "qwen3")
    assert set(chains_run) == {3, 4}
