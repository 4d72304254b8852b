"""What specjax wrote in each version of a format still opens. tests/model has the converted folders."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import load_drafter, load_model
from specjax.bench.results.report import Report
from specjax.bench.results.summary import summarise
from specjax.bench.results.text import render
from specjax.errors import TrainingError
from specjax.model.draft.export import export_eagle3, export_medusa
from specjax.train.data import generator
from specjax.train.data.cache import Cache
from specjax.train.run import Run
from tests.stored_formats import BENCH, KINDS, STOPPED_AT, TRAINING, TRAINING_V2, copy_inputs, train_in


class Restored(Exception):
    pass


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(ours, theirs, atol=0):
    assert weights(ours).keys() == weights(theirs).keys()
    for name, array in weights(ours).items():
        np.testing.assert_allclose(array, weights(theirs)[name], rtol=0, atol=atol, err_msg=name)


@pytest.fixture(scope="module")
def target():
    return load_model(TRAINING / "target")


@pytest.fixture(params=[TRAINING, TRAINING_V2], ids=["v1", "v2"])
def folder(request, tmp_path, monkeypatch):
    """A copy, in which a run fails if it cannot find its answers in the cache."""
    monkeypatch.setattr(generator.DataGenerator, "write", lambda *_: pytest.fail("The cached answers were not used"))
    copy_inputs(tmp_path)
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_an_eagle3_head_loads(target, tmp_path):
    drafter = load_drafter(TRAINING / "eagle3", target)
    assert (drafter.taps, drafter.window) == ((0, 1, 3), 32)
    export_eagle3(drafter.head, tmp_path)
    assert_same_weights(tmp_path, TRAINING / "eagle3")


def test_medusa_heads_load_with_their_tree(target, tmp_path):
    drafter = load_drafter(TRAINING / "medusa", target)
    choices = json.loads((TRAINING / "medusa/config.json").read_text())["medusa_choices"]
    assert sorted(map(list, drafter.shape.choices)) == sorted(choices)
    export_medusa(drafter.heads, tmp_path)
    assert_same_weights(tmp_path, TRAINING / "medusa")


@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_finds_its_cache_and_its_checkpoint(kind, folder, monkeypatch):
    restore = Run.restore

    def restore_then_stop(run, like):
        raise Restored(*restore(run, like))

    monkeypatch.setattr(Run, "restore", restore_then_stop)
    monkeypatch.setattr(Cache, "keep_states", lambda *_: pytest.fail("The cached states were not used"))
    with pytest.raises(Restored) as restored:
        train_in(folder, kind, folder / f"{kind}-stopped")
    arrays, facts = restored.value.args
    # Both versions hold the same two steps, so this puts each array of the first under its key.
    with np.load(TRAINING_V2 / f"{kind}-stopped/training/checkpoint.npz") as named:
        assert {*arrays, "facts"} == named.keys()
        for key, array in arrays.items():
            np.testing.assert_allclose(array, named[key], rtol=1e-2, atol=1e-2 * abs(named[key]).max(), err_msg=key)
    assert facts["step"] == len(facts["history"]) == STOPPED_AT


def test_a_stopped_run_refuses_another_target(folder):
    tensors = weights(folder / "target")
    save_file(tensors | {"model.norm.weight": 2 * tensors["model.norm.weight"]}, folder / "target/model.safetensors")
    with pytest.raises(TrainingError, match="digest of the target was"):
        train_in(folder, "medusa", folder / "medusa-stopped")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_ends_with_the_weights_that_it_would_have_had(kind, folder):
    train_in(folder, kind, folder / f"{kind}-stopped")
    assert_same_weights(folder / f"{kind}-stopped", TRAINING / kind, atol=1e-3)


def test_benchmark_results_load_and_give_the_same_summary():
    report = Report.load(BENCH / "prompts.json")
    summary = summarise(report.table("turns"))
    assert [row["drafter"] for row in summary] == ["plain", "ngram"]
    for ours, stored in zip(summary, report.table("prompts"), strict=True):
        assert {name: ours[name] for name in stored} == pytest.approx(stored)
    assert "ngram" in render(report)
