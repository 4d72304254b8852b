import json
import pickle
import zipfile

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from specjax import LLM, DrafterConfig, SamplingParams
from specjax.checkpoint.token_map import read_token_map
from specjax.engine.setup.weights import snapshot, with_values
from specjax.errors import ConfigError, SpecjaxError
from specjax.model.adapters.reduced_head import reduce_vocabulary
from specjax.model.families.llama import Llama
from tests.tiny_models import TINY, tiny_model

KEPT, EOS = [30, 4, 9, 0, 31], 2
STATES = np.random.default_rng(0).standard_normal((2, 3, TINY.hidden_size), np.float32)

logits = jax.jit(Llama.logits)


def masked_logits(model):
    return np.where(np.isin(np.arange(TINY.vocab_size), [*KEPT, EOS]), logits(model, STATES), -np.inf)


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_keeps_only_the_map_and_the_eos(tied):
    full = tiny_model(tie_embeddings=tied, eos_token_ids=(EOS, 4))
    reduced = snapshot(reduce_vocabulary(full, KEPT))
    np.testing.assert_allclose(logits(reduced, STATES), masked_logits(full), atol=1e-5)
    assert np.isfinite(logits(full, STATES)).all()
    assert [leaf.shape for leaf in jax.tree.leaves(reduced.head)] == [(TINY.vocab_size,), (6, TINY.hidden_size)]


def test_full_new_weights_reduce_to_the_same_kind_of_model():
    old, new = (tiny_model(seed, eos_token_ids=(EOS, 4)) for seed in (0, 1))
    updated = reduce_vocabulary(with_values(jax.eval_shape(lambda: old), new, "float32"), KEPT)
    assert jax.tree.structure(updated) == jax.tree.structure(jax.eval_shape(lambda: reduce_vocabulary(old, KEPT)))
    np.testing.assert_allclose(logits(updated, STATES), masked_logits(new), atol=1e-5)


def test_a_map_that_does_not_fit_is_refused():
    with pytest.raises(ConfigError, match="holds 32, outside the model's vocabulary of 0 to 31"):
        reduce_vocabulary(tiny_model(), [3, 32])
    with pytest.raises(ConfigError, match="reduced already"):
        jax.eval_shape(lambda: reduce_vocabulary(reduce_vocabulary(tiny_model(), KEPT), KEPT))


def test_every_form_of_a_map_reads_alike(tmp_path):
    ids = [*KEPT, 4]
    (tmp_path / "map.json").write_text(json.dumps(ids))
    save_file({"any name": np.array(ids)}, tmp_path / "map.safetensors")
    with zipfile.ZipFile(tmp_path / "map.pt", "w") as archive:  # as `torch.save` writes a list
        archive.writestr("map/data.pkl", pickle.dumps(ids, protocol=2))
    for source in (ids, np.array(ids), str(tmp_path / "map.json"), tmp_path / "map.safetensors", tmp_path / "map.pt"):
        assert read_token_map(source) == sorted(KEPT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "one or more"),
        ('{"a": 1}', "must be a list"),
        ("[1, -3]", "holds -3"),
        ("[1, 2.5]", "holds 2.5"),
        ("[true]", "holds True"),
        ("[[1]]", r"holds \[1\]"),
        ("[1,", "damaged"),
    ],
)
def test_a_bad_map_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "map.json").write_text(text)
    with pytest.raises(SpecjaxError, match=rf"map\.json.*{message}"):
        read_token_map(tmp_path / "map.json")


def test_a_file_that_is_no_map_is_refused(tmp_path):
    save_file({"d2t": np.arange(2), "t2d": np.arange(2)}, tmp_path / "two.safetensors")
    with pytest.raises(ConfigError, match="one tensor, not 2"):
        read_token_map(tmp_path / "two.safetensors")
    with pytest.raises(ConfigError, match="no such file"):
        read_token_map(tmp_path / "absent.pt")


@pytest.mark.slow
def test_a_full_drafter_changes_no_text_of_a_reduced_target():
    full, params = tiny_model(), SamplingParams(top_p=0.9, seed=1, max_tokens=40)
    plain, drafted = (
        LLM(reduce_vocabulary(full, KEPT), drafter, adaptive=False, max_model_len=64).generate([[1, 5, 7]], params)[0]
        for drafter in (None, DrafterConfig(full, depth=3, top_k=2))
    )
    assert set(plain.token_ids) <= set(KEPT)
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted > 0
