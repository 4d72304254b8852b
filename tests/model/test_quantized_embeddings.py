"""Embedding tables in int8, against a model whose table holds the same values in floats."""

import jax
import numpy as np
import pytest

from specjax import LLM, load_model
from specjax.engine.setup.weights import cast
from specjax.model.loading.conversion import convert
from specjax.model.quantize import quantize, with_quantized_embeddings
from specjax.pytree import size_of
from tests.decode.reference import logits_of
from tests.engine.test_families import GREEDY, PROMPT, SMALL, assert_greedy
from tests.model.test_families import FOLDERS

TOKENS = np.arange(48)[None]


@pytest.mark.parametrize(("name", "tied"), [("llama", False), ("gemma3_text", True)])
def test_a_table_loads_packed_converts_and_stays_tied(name, tied, tmp_path):
    exact = load_model(FOLDERS[name], "float32")
    packed = load_model(FOLDERS[name], "float32", quantize_embeddings=True)
    table = exact.embedding.weight[...]
    rounded = packed.embedding.lookup(TOKENS)[0]
    assert (np.abs(rounded - table) <= np.abs(table).max(axis=1, keepdims=True) / 253).all()
    assert size_of(packed.embedding) == table.size + 4 * len(table)
    in_memory = with_quantized_embeddings(exact)
    exact.embedding.weight.set_value(rounded)
    expected = logits_of(exact, TOKENS)
    converted = load_model(convert(FOLDERS[name], tmp_path / "converted", quantize_embeddings=True), "float32")
    for model in (packed, in_memory, converted):
        np.testing.assert_allclose(logits_of(model, TOKENS), expected, atol=3e-5)

    both = load_model(FOLDERS[name], "float32", quantization="fp8", quantize_embeddings=True)
    assert jax.tree.structure(both) == jax.tree.structure(quantize(packed, "fp8")) and (both.head is None) == tied
    assert cast(packed, "bfloat16").embed(TOKENS).dtype == "bfloat16"


@pytest.mark.slow
def test_the_engine_with_new_weights_and_a_token_map():
    model = load_model(FOLDERS["gemma3_text"], "float32")
    llm = LLM(model, "suffix", quantize_embeddings=True, token_map=list(range(48)), **SMALL)
    model.embedding.weight.set_value(model.embedding.weight[...][::-1])
    llm.update_weights(model)
    assert_greedy(with_quantized_embeddings(model), llm.generate([PROMPT], GREEDY)[0])
