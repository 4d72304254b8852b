"""Dumps hold what the model computed, and change nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import LLM, ConfigError, DrafterConfig, SamplingParams, TensorDump
from specjax.cache.none import NoCache
from specjax.decode import generate
from specjax.model.draft.eagle import random_eagle
from tests.engine.test_families import assert_greedy
from tests.tiny_models import blurred, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=10)
SIZES = {"max_num_seqs": 1, "max_model_len": 64, "adaptive": False}


def read(folder):
    return {path.stem: np.load(path) for path in folder.glob("*.npy")}


def assert_computed(model, text, step, node):
    """One token of a step, against a pass with no cache over the `text` that ends with it."""
    layers = model.config.num_layers
    final, states, _ = model(jnp.array([text]), jnp.arange(len(text))[None], NoCache(), tuple(range(layers + 1)))
    expected = dict(zip(["embedding", *(f"layer.{index:03}" for index in range(layers))], states[0, -1], strict=True))
    expected |= {"final": final[0, -1], "logits": model.logits(final)[0, -1]}
    assert (step["tokens"][0, node], step["positions"][0, node]) == (text[-1], len(text) - 1)
    for name, value in expected.items():
        np.testing.assert_allclose(step[name][0, node], value, atol=1e-4, err_msg=name)


def test_the_files_retell_a_run(tmp_path):
    model, prompt = tiny_model(), [1, 2, 3, 4, 5, 6]
    drafter = DrafterConfig(blurred(model, 0.05), depth=3, top_k=2, tree_size=6)
    llm = LLM(model, drafter, dump_tensors=tmp_path / "dump", **SIZES)
    llm.warm_up()
    [result] = llm.generate([prompt], GREEDY)
    assert_greedy(model, result)
    assert (tmp_path / "dump").stat().st_mode & 0o077 == 0

    first, *later = sorted((tmp_path / "dump").iterdir())
    assert [first.name, later[0].name, len(later)] == ["000001-prefill", "000002-round", result.stats.rounds]
    assert read(first)["tokens"].tolist() == [prompt[:-1]]
    assert_computed(model, prompt[:-1], read(first), -1)

    step, branch, node = read(later[0]), [], 5
    while node:
        branch.insert(0, int(step["tokens"][0, node]))
        node = step["tree.parents"][0, node]
    assert_computed(model, prompt + branch, step, 5)

    told = []
    for step in map(read, later):
        [length] = step["path.length"]
        tokens = step["path.tokens"][0, :length]
        assert (step["logits"][0, step["path.nodes"][0, :length]].argmax(axis=-1) == tokens).all()
        told += tokens.tolist()
    assert told == result.token_ids and len(later) < len(told)


@pytest.mark.slow
def test_filters_keep_some_in_memory_beside_a_drafters_own_taps():
    model = tiny_model(num_layers=4)
    head = DrafterConfig(random_eagle(model.config, jnp.bfloat16, version=3), depth=2, top_k=2)
    params = SamplingParams(seed=1, max_tokens=10, logprobs=0)
    dump = TensorDump(names=["Layer.001 ", "path.l"])
    [found] = LLM(model, head, dtype="bfloat16", dump_tensors=dump, **SIZES).generate([[1, 2, 3]], params)
    [expected] = LLM(model, head, dtype="bfloat16", **SIZES).generate([[1, 2, 3]], params)
    assert (found.logprobs, found.stats.rounds) == (expected.logprobs, expected.stats.rounds)
    assert {kind: sorted(tensors) for kind, tensors in dump.latest.items()} == {
        "prefill": ["layer.001", "live"],
        "round": ["layer.001", "live", "path.length"],
    }
    assert dump.latest["prefill"]["layer.001"].dtype == np.float32


def test_a_program_with_no_dump_has_no_callback():
    def run(model, prompts):
        return generate(model, prompts, jnp.array([4]), max_tokens=4).tokens

    assert "callback" not in str(jax.make_jaxpr(run)(tiny_model(), np.ones((1, 4), np.int32)))


def test_mistakes_are_refused_and_no_file_is_touched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    mistakes = {
        "is not empty": tmp_path,
        "Cannot dump tensors into": tmp_path / "notes.txt",
        r"'layer.9' in its name.*layer.001, final, logits": TensorDump(tmp_path / "new", ["logits", "layer.9"]),
        "a folder or a TensorDump, not bool": True,
    }
    for message, dump in mistakes.items():
        with pytest.raises(ConfigError, match=message):
            LLM(tiny_model(num_layers=2), dump_tensors=dump)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
