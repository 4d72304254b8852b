import contextlib
import dataclasses
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import LLM, SamplingParams, load_drafter
from specjax.checkpoint.folder import open_checkpoint
from specjax.cli.commands.train import train as train_command
from specjax.engine.setup.trained_drafters import trained_for
from specjax.errors import CheckpointError, SpecjaxError, TrainingError
from specjax.train.data import generator as writing
from specjax.train.data import teacher
from specjax.train.fitting import optimiser, trainer
from specjax.train.fitting.arithmetic import matmul_rate
from specjax.train.run import Run, open_run
from specjax.train.settings import Settings, flag
from tests.train.test_stored import zero_the_middle

LARGE_PROGRAMS = {f"jit({name})" for name in ("generate", "_states", "begin", "gradients", "update", "are_finite")}


def weights(out):
    return load_file(out / "model.safetensors")


def assert_same_weights(a, b, atol=0):
    assert weights(a).keys() == weights(b).keys()
    for name, array in weights(a).items():
        np.testing.assert_allclose(array, weights(b)[name], rtol=0, atol=atol, err_msg=name)


def count_updates(monkeypatch, change=lambda number, learner: learner):
    calls, real = [], optimiser.update

    def update(*args):
        calls.append(args)
        return change(len(calls), real(*args))

    update.lower = real.lower
    monkeypatch.setattr(optimiser, "update", update)
    return calls


@contextlib.contextmanager
def compiles():
    """The names of the programs that compile in this thread, and of those that compile in others."""
    here, elsewhere = [], []

    def listen(event, seconds, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            (here if threading.current_thread() is threading.main_thread() else elsewhere).append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield here, elsewhere
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="module")
def trained(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    with compiles() as names:
        return out, run(out, trials=4), names


def test_auto_finds_a_drafter_that_has_learnt_enough(trained, target):
    out, report, _ = trained
    assert not report.shortfall and out in trained_for(open_checkpoint(target))


def test_the_large_programs_compile_ahead_and_side_by_side(trained):
    here, elsewhere = trained[2]
    assert "jit(begin)" in elsewhere  # the others may be left over from another test
    assert not set(here) & LARGE_PROGRAMS


@pytest.mark.slow
def test_on_an_accelerator_they_compile_once_and_before_the_data_is_written(run, tmp_path, monkeypatch):
    real = Settings.for_machine
    monkeypatch.setattr(Settings, "for_machine", lambda self, **machine: real(self, **machine | {"on_cpu": False}))
    monkeypatch.setattr(trainer, "matmul_rate", functools.partial(matmul_rate, side=512))
    with compiles() as (here, elsewhere):
        report = run(
            tmp_path, prompts=(), raw=False, examples=24, max_length=96, minutes=20, epochs=2, trials=1, accumulate=2
        )
    assert not set(here) & LARGE_PROGRAMS
    assert report.arithmetic_share > 0
    # Three programs write and one decodes the trials. No batch is narrow, which only the data shows.
    assert [elsewhere.count(f"jit({name})") for name in ("generate", "_states", "gradients", "update")] == [4, 2, 2, 1]


def test_a_useless_drafter_is_an_error_and_the_same_folder_takes_a_better_try(
    trained, target, options, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("specjax.cli.common.keep_compiled_programs", lambda: None)
    monkeypatch.setattr(writing.DataGenerator, "write", lambda *_: pytest.fail("The answers were written again"))
    with pytest.raises(TrainingError, match=r"too little .* 1\.\d\d tokens a round.* more data or --epochs"):
        train_command(str(target), tmp_path, **options | {"trials": 4, "epochs": 1, "learning_rate": 1e-9})
    assert "Use it" not in capsys.readouterr().out
    untrained = json.loads((tmp_path / "report.json").read_text())
    assert trained[1].tokens_per_round > 1.5 * untrained["tokens_per_round"]

    train_command(str(target), tmp_path, **options)
    assert "Use it with --drafter" in capsys.readouterr().out
    assert_same_weights(tmp_path, trained[0])


def test_without_trials_the_held_out_accuracy_tells_a_useless_drafter(trained):
    report = dataclasses.replace(trained[1], tokens_per_round=None)
    assert report.shortfall is None
    assert "right 2.0% of the time" in dataclasses.replace(report, held_out_accuracy=[0.02, 0.5]).shortfall


def test_a_run_leaves_its_report_and_its_plot(trained):
    out, report, _ = trained
    assert json.loads((out / "report.json").read_text()) == dataclasses.asdict(report)
    assert (out / "training.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_run_resumes_and_reaches_the_same_weights(trained, run, tmp_path, monkeypatch):
    def interrupt(number, learner):
        if number == 3:
            raise KeyboardInterrupt
        return learner

    calls = count_updates(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, save_seconds=0)
    assert not (tmp_path / "config.json").exists()
    with pytest.raises(TrainingError, match="--seed was 0, and is now 1"):
        run(tmp_path, seed=1)

    report = run(tmp_path, cache_states=False)
    assert len(calls) == report.steps + 1
    assert_same_weights(tmp_path, trained[0])


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(
    trained, run, tmp_path, monkeypatch
):
    def spoil(number, learner):
        if number == 2:
            learner.network.head.fc.weight.set_value(learner.network.head.fc.weight[...] * np.nan)
        return learner

    calls = count_updates(monkeypatch, spoil)
    with pytest.raises(TrainingError, match="not finite at step 3"):
        run(tmp_path, save_seconds=0)
    report = run(tmp_path)
    assert len(calls) == report.steps + 1
    assert_same_weights(tmp_path, trained[0])


def test_a_finished_run_is_not_trained_again_or_passed_off_as_another(trained, run, monkeypatch):
    calls = count_updates(monkeypatch)
    assert run(trained[0], trials=4).tokens_per_round == trained[1].tokens_per_round
    assert not calls
    with pytest.raises(TrainingError, match=r"--learning-rate was 0\.01"):
        run(trained[0], learning_rate=0.5)


def test_a_damaged_cache_is_computed_again_and_gives_the_same_weights(trained, run, options, tmp_path):
    cache = shutil.copytree(options["cache"], tmp_path / "cache")
    for pattern in ("*/answers-*/00000000.npz", "*/states/*.0.npz"):
        for path in cache.glob(pattern):
            zero_the_middle(path)
    run(tmp_path / "out", cache=cache)
    assert_same_weights(tmp_path / "out", trained[0])


def test_minutes_end_the_run_with_the_rate_run_down(trained, run, tmp_path, monkeypatch):
    calls = count_updates(monkeypatch)
    monkeypatch.setattr(Run, "seconds", property(lambda _: 180.0 * len(calls)))
    report = run(tmp_path, minutes=60, save_seconds=3600)
    assert 54 < report.minutes <= 60
    rates = [args[-1] for args in calls]
    assert rates[-1] < 0.1 * max(rates)


def test_medusa_reuses_the_data_and_loads_with_its_fitted_tree(trained, run, model, tmp_path, monkeypatch):
    monkeypatch.delattr(writing, "jit_generate")
    monkeypatch.delattr(teacher, "_states")
    report = run(tmp_path, kind="medusa", accumulate=2, epochs=8, learning_rate=0.05)
    assert report.held_out_accuracy[0] > 0.3

    config = json.loads((tmp_path / "config.json").read_text())
    shape = load_drafter(tmp_path, model).shape
    assert (shape.size, [list(path) for path in shape.choices]) == (32, config["medusa_choices"])

    (tmp_path / "config.json").write_text(json.dumps(config | {"specjax_format": 2}))
    with pytest.raises(CheckpointError, match="has format 2"):
        load_drafter(tmp_path, model)


def test_a_run_that_could_not_start_may_be_repeated_with_other_settings(run, tmp_path):
    (text := tmp_path / "text.txt").write_text("too short")
    with pytest.raises(TrainingError, match="--temperature is for what the target writes"):
        run(tmp_path / "out", prompts=(), data=(text,))
    with pytest.raises(TrainingError, match="The data gives 1 examples"):
        run(tmp_path / "out", prompts=(), data=(text,), temperature=0.7, raw=False)


def test_a_folder_that_is_not_the_runs_own_is_refused(run, tmp_path):
    with open_run(tmp_path / "busy", None), pytest.raises(TrainingError, match="Another run"):
        run(tmp_path / "busy")
    (tmp_path / "file").touch()
    with pytest.raises(TrainingError, match="holds other files"):
        run(tmp_path)
    with pytest.raises(TrainingError, match="Cannot use"):
        run(tmp_path / "file" / "below-it")


def test_a_run_that_is_refused_at_once_leaves_its_folder_as_it_was(run, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("new", "empty"):
        with pytest.raises(SpecjaxError, match="Cannot read"):
            run(tmp_path / name, prompts=(tmp_path / "missing.txt",))
    assert list(tmp_path.rglob("*")) == [tmp_path / "empty"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "medusa"])
def test_with_no_data_the_target_writes_its_own_and_the_drafter_keeps_the_text(run, target, tmp_path, kind):
    report = run(tmp_path, kind=kind, prompts=(), raw=False, examples=64, max_length=128, temperature=0.7, epochs=8)
    assert report.examples == 62
    params = SamplingParams(temperature=0, max_tokens=40)
    plain, drafted = (
        LLM(target, drafter, adaptive=False).chat([{"role": "user", "content": "Hi"}], params)
        for drafter in (None, tmp_path)
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.tokens_per_round > 1.3


def command(target, options, out, *more):
    values = options | {"prompts": options["prompts"][0]}
    flags = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in values.items()]
    return [sys.executable, "-m", "specjax", "train", str(target), f"--out={out}", *flags, *more]


@pytest.mark.slow
def test_after_a_kill_the_same_command_reaches_the_same_weights(target, options, tmp_path):
    subprocess.run(command(target, options, tmp_path / "whole"), check=True)
    again = command(target, options, tmp_path / "killed", "--save-seconds=0")
    with subprocess.Popen(again) as process:
        while process.poll() is None and not (tmp_path / "killed/training/checkpoint.npz").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    subprocess.run(again, check=True)
    assert_same_weights(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.slow
def test_two_devices_train_as_one_does(target, options, tmp_path):
    for devices in ("1", "2"):
        line = command(target, options, tmp_path / devices, "--epochs=1", "--no-cache-states", "--trials=2")
        subprocess.run(line, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices})
    assert_same_weights(tmp_path / "1", tmp_path / "2", atol=1e-4)
