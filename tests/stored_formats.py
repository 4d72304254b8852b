"""Tiny files as specjax first wrote them. `python -m tests.stored_formats` writes those that are missing.

They stand for the files that users have, so a released one is never written again: a new format gets a new folder.
"""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from specjax import DrafterConfig
from specjax.bench.prompts import run_prompts_benchmark
from specjax.bench.settings import PromptsSettings
from specjax.train.job import train
from specjax.train.run import Run
from specjax.train.settings import Settings

GOLDEN = Path(__file__).parent / "golden"
TRAINING, BENCH = GOLDEN / "training-v1", GOLDEN / "bench-v1"
TRAINING_V2 = GOLDEN / "training-v2"  # stopped runs and their cache, for the target and the prompts of the first
KINDS, STOPPED_AT = ("eagle3", "medusa"), 2


def train_in(folder, kind, out):
    """Start or resume a run of four steps, beside the target, prompts and cache in `folder`."""
    settings = Settings(kind=kind, prompts=(folder / "prompts.txt",), cache=folder / "cache", raw=True, trials=0)
    sizes = {"max_length": 32, "depth": 2, "epochs": 4, "draft_vocab": 32, "batch_size": 4, "save_seconds": 0}
    return train(folder / "target", out, dataclasses.replace(settings, temperature=0.0, **sizes))


def copy_inputs(folder):
    shutil.copytree(TRAINING / "target", folder / "target")
    shutil.copy(TRAINING / "prompts.txt", folder)


def _write_training(folder):
    copy_inputs(folder)
    save = Run.save

    def save_then_stop(run, arrays, **facts):
        save(run, arrays, **facts)
        if facts["step"] == STOPPED_AT:
            raise KeyboardInterrupt

    for kind in KINDS:
        with mock.patch.object(Run, "save", save_then_stop), contextlib.suppress(KeyboardInterrupt):
            train_in(folder, kind, folder / f"{kind}-stopped")
    shutil.rmtree(folder / "target")
    (folder / "prompts.txt").unlink()


def _write_bench(folder):
    drafters = {"ngram": DrafterConfig("ngram")}
    with contextlib.chdir(TRAINING):  # the results record these paths
        settings = PromptsSettings(model="target", prompts=Path("prompts.txt"), raw=True, drafters=drafters, limit=2)
        run_prompts_benchmark(dataclasses.replace(settings, max_tokens=8), folder)
    for table in folder.glob("*.csv"):
        table.unlink()


if __name__ == "__main__":
    for place, write in ((TRAINING_V2, _write_training), (BENCH, _write_bench)):
        if not place.exists():
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch) / place.name)
                shutil.move(Path(scratch) / place.name, place)
