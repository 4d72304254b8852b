"""Our logits against transformers', on the checkpoints that scripts/golden/models.py wrote."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.model.loading.conversion import convert
from specjax.model.loading.kinds import load_model
from specjax.model.saving import save_model
from specjax.paged_attention.attention import PagedCache

STORED = {
    "plain": "float32",
    "tied-llama3": "bfloat16",
    "sharded-biases": "float16",
    "bin-tied": "bfloat16",
    "bin-float32": "float32",
    "bin-legacy-sharded": "float16",
    "qwen2": "bfloat16",
    "qwen3-yarn": "bfloat16",
    "mistral": "bfloat16",
    "mistral-window": "bfloat16",
    "qwen2-window": "bfloat16",
}


@jax.jit
def logits_of(model, tokens):
    length = tokens.shape[1]
    pool, table = model.create_pool(num_pages=3, page_size=16), jnp.array([[2, 1]])
    cache = PagedCache.extend(pool, table, "xla", prefix=jnp.array([0]), live=jnp.array([length]), mask=length)
    final, _, _ = model(tokens, jnp.arange(length)[None], cache)
    return model.logits(final)


def assert_matches(model, folder, atol):
    expected = np.load(folder / "expected.npz")
    np.testing.assert_allclose(logits_of(model, expected["tokens"]), expected["logits"], atol=atol, rtol=0)


@pytest.mark.parametrize("case", STORED)
def test_float32_logits_match_transformers(golden, case):
    assert_matches(load_model(golden / "llama" / case, "float32"), golden / "llama" / case, atol=2e-5)


@pytest.mark.parametrize(("case", "atol"), [("tied-llama3", 0.25), ("sharded-biases", 0.03)])
def test_half_precision_logits_are_close(golden, case, atol):
    assert_matches(load_model(golden / "llama" / case), golden / "llama" / case, atol)


@pytest.mark.parametrize(("case", "dtype"), STORED.items())
def test_the_stored_dtype_is_kept_by_default(golden, case, dtype):
    assert {leaf.dtype.name for leaf in jax.tree.leaves(load_model(golden / "llama" / case))} == {dtype}


@pytest.mark.parametrize("case", ["llama/sharded-biases", "llama/bin-tied", "llama/bin-legacy-sharded", "converted-v1"])
def test_reading_in_blocks_changes_nothing(golden, case, monkeypatch):
    whole = load_model(golden / case)
    monkeypatch.setattr("specjax.checkpoint.tensor._BLOCK_BYTES", 230)
    jax.tree.map(np.testing.assert_array_equal, load_model(golden / case), whole)


@pytest.mark.parametrize("case", ["qwen2", "qwen3-yarn"])
def test_a_family_survives_exporting_and_converting(golden, case, tmp_path):
    save_model(load_model(golden / "llama" / case), tmp_path / "exported")
    converted = convert(tmp_path / "exported", tmp_path / "converted")
    assert_matches(load_model(converted, "float32"), golden / "llama" / case, atol=2e-5)


def test_a_folder_of_format_version_1_still_loads(golden):
    """Never write this folder again: it stands for the ones that users have."""
    assert_matches(load_model(golden / "converted-v1", "float32"), golden / "llama" / "tied-llama3", atol=2e-5)
