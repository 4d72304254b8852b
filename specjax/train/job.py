"""A whole training run: data, training, export and a trial."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import jax

from specjax.atomic import write_atomically
from specjax.checkpoint.fingerprint import fingerprint
from specjax.checkpoint.folder import Checkpoint
from specjax.engine.setup.trained_drafters import note_trained
from specjax.errors import CheckpointError, TrainingError, brief
from specjax.kernels.device import device_profile
from specjax.model.loading.kinds import load_model, open_target, target_config
from specjax.paths import expand
from specjax.text.end_of_turn import end_of_turn_ids
from specjax.text.tokenizer import Tokenizer
from specjax.train import version_1
from specjax.train.data.batches import hold_out
from specjax.train.data.cache import Cache
from specjax.train.data.corpus import gather
from specjax.train.data.examples import read_data
from specjax.train.display import Display
from specjax.train.fitting.compiler import Compiler
from specjax.train.fitting.trainer import Trainer
from specjax.train.report import Report, draw
from specjax.train.run import Run, open_run
from specjax.train.settings import Plan, Settings, flag
from specjax.train.trials import Trials

_NO_PART_OF_THE_RESULT = ("cache", "cache_states", "save_seconds", "trials", "data", "prompts")
_KEPT_DEFAULTS = ("epochs", "batch_size")
_OPEN_UNTIL_TRAINED = ("learning_rate", "minutes")
_TARGET = "digest of the target"


def train(
    source: str | Path, out: Path, settings: Settings, *, revision: str | None = None, progress: bool = False
) -> Report:
    """Train a drafter for the model at `source` into `out`, or resume the run that is there.

    If the report has a `shortfall`, the next call on `out` trains again, with any settings and the answers so far.
    """
    display, on_cpu = Display(progress), device_profile().is_cpu
    with open_run(out, settings.minutes) as run, contextlib.closing(Compiler()) as compiler:
        checkpoint = open_target(source, revision=revision)
        config = target_config(checkpoint)
        if (tokenizer := Tokenizer.from_folder(checkpoint.folder)) is None:
            raise TrainingError(f"{source} has no tokenizer, which training needs")
        if run.notes.get("has_weights"):  # the defaults may have changed since
            kept = {name: run.notes[flag(name)] for name in _KEPT_DEFAULTS if getattr(settings, name) is None}
            settings = dataclasses.replace(settings, **kept)
        plan = settings.for_machine(
            on_cpu=on_cpu,
            devices=jax.device_count(),
            memory=(jax.devices()[0].memory_stats() or {}).get("bytes_limit", 2**34),
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            max_positions=config.max_positions,
        )
        given = read_data(plan, tokenizer)
        dtype = ("float32" if on_cpu else "bfloat16") if plan.dtype == "auto" else plan.dtype
        target = load_model(checkpoint, dtype, progress=progress)

        cache = _open_cache(checkpoint, tokenizer, dtype, plan, run, display)
        trainer = Trainer(target, plan, run, cache, display, compiler)
        examples = gather(target, tokenizer, given, plan, run, cache, display, compiler, trainer.compile_early)
        training, held_out = hold_out(examples, plan.seed)
        trials = Trials(target, held_out[: plan.trials], plan.max_length // 4, end_of_turn_ids(config, tokenizer))
        if "report" not in run.notes:
            report, history = trainer.train(training, held_out, trials)
            run.note(**_facts(plan, trained=True), has_weights=True, report=dataclasses.asdict(report), history=history)
        run.drop_checkpoints()
        report = _conclude(run, trials, display)
        if not report.shortfall:
            _note_for_auto(checkpoint, run.out, report, display)
        return report


def _open_cache(
    checkpoint: Checkpoint, tokenizer: Tokenizer, dtype: str, plan: Plan, run: Run, display: Display
) -> Cache:
    """It also holds the run to this target and these settings."""
    root = expand(plan.cache) if plan.cache else run.work / "cache"
    name = fingerprint(checkpoint, dtype)
    earlier = None
    may_be_old = run.notes.get(_TARGET, name) != name or version_1.has_caches(root)
    if may_be_old and target_config(checkpoint).model_type in version_1.FAMILIES:
        old_name = version_1.fingerprint(checkpoint, dtype)
        if run.notes.get(_TARGET) == old_name:
            run.notes[_TARGET] = name
        config = target_config(checkpoint)
        # Version 1's answers ran on past any other end of a turn, which only a run that has learnt from them needs.
        stopped_rightly = set(end_of_turn_ids(config, tokenizer)) <= {
            *(config.eos_token_ids or [tokenizer.eos_token_id])
        }
        earlier = root / old_name if stopped_rightly or run.notes.get("has_weights") else None
    run.insist(**_facts(plan, trained="report" in run.notes), **{_TARGET: name})
    return Cache(root / f"target-{name}", display, earlier)


def _conclude(run: Run, trials: Trials, display: Display) -> Report:
    report = Report(**run.notes["report"])
    if trials.examples:
        display.say(f"Decoding {len(trials.examples)} held-out prompts")
        tokens, rounds = trials.decode(run.out)
        report = dataclasses.replace(report, tokens_per_round=tokens / rounds, decoded_tokens=tokens)
    draw(report, run.notes["history"], run.out / "training.png")
    report = dataclasses.replace(report, minutes=run.seconds / 60)
    write_atomically(run.out / "report.json", json.dumps(dataclasses.asdict(report), indent=2).encode())
    if report.shortfall:
        run.start_over()
    return report


def _note_for_auto(target: Checkpoint, out: Path, report: Report, display: Display) -> None:
    try:
        note_trained(target, out, report.tokens_per_round)
    except (OSError, CheckpointError) as error:
        display.say(f"The drafter auto will not find this one: {brief(error)}")


def _facts(plan: Plan, *, trained: bool) -> dict[str, Any]:
    """The settings that a later attempt has to repeat. The data is compared by its content."""
    free = _NO_PART_OF_THE_RESULT + (() if trained else _OPEN_UNTIL_TRAINED)
    names = (field.name for field in dataclasses.fields(Settings))
    facts = {flag(name): getattr(plan, name) for name in names if name not in free}
    return facts | {"number of rows in a full batch": plan.rows[plan.max_length]}
