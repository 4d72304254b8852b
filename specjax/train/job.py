"""A whole training run: data, training, export and a trial."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import jax

from specjax.atomic import write_atomically
from specjax.engine.tokenizer import Tokenizer
from specjax.errors import TrainingError
from specjax.model.checkpoint import load_model, open_checkpoint, target_config
from specjax.model.llama import Llama
from specjax.paths import expand
from specjax.train.batches import hold_out
from specjax.train.compiler import Compiler
from specjax.train.corpus import gather
from specjax.train.data import digest, read_data
from specjax.train.display import Display
from specjax.train.report import Report, draw
from specjax.train.run import Run, open_run
from specjax.train.settings import Plan, Settings, flag
from specjax.train.trainer import Trainer
from specjax.train.trials import Trials
from specjax.train.writing import stop_tokens

_NO_PART_OF_THE_RESULT = ("cache", "cache_states", "save_seconds", "trials", "data", "prompts", "on_cpu", "widths")
_OPEN_UNTIL_TRAINED = ("learning_rate", "minutes")


def train(source: str | Path, out: Path, settings: Settings, *, progress: bool = False) -> Report:
    """Train a drafter for the model at `source` into `out`, or resume the run that is there.

    If the report has a `shortfall`, the next call on `out` trains again, with any settings and the answers so far.
    """
    display, on_cpu = Display(progress), jax.default_backend() == "cpu"
    with open_run(out, settings.minutes) as run, contextlib.closing(Compiler()) as compiler:
        checkpoint = open_checkpoint(source)
        config = target_config(checkpoint)
        if (tokenizer := Tokenizer.from_folder(checkpoint.folder)) is None:
            raise TrainingError(f"{source} has no tokenizer, which training needs")
        if settings.epochs is None and run.notes.get("has_weights"):  # the default may have changed since
            settings = dataclasses.replace(settings, epochs=run.notes[flag("epochs")])
        plan = settings.for_machine(
            on_cpu=on_cpu, devices=jax.device_count(), vocab_size=config.vocab_size, max_positions=config.max_positions
        )
        given = read_data(plan, tokenizer)
        dtype = ("float32" if on_cpu else "bfloat16") if plan.dtype == "auto" else plan.dtype
        target = load_model(checkpoint, dtype, progress=progress)

        name = _fingerprint(target)
        run.insist(**_facts(plan, trained="report" in run.notes), **{"digest of the target": name})
        cache = (expand(plan.cache) if plan.cache else run.work / "cache") / name
        trainer = Trainer(target, plan, run, cache, display, compiler)
        examples = gather(target, tokenizer, given, plan, run, cache, display, compiler, trainer.compile_early)
        training, held_out = hold_out(examples, plan.seed)
        trials = Trials(target, held_out[: plan.trials], plan.max_length // 4, stop_tokens(target, tokenizer))
        if "report" not in run.notes:
            report, history = trainer.train(training, held_out, trials)
            run.note(**_facts(plan, trained=True), has_weights=True, report=dataclasses.asdict(report), history=history)
        run.drop_checkpoints()
        return _conclude(run, trials, display)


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


def _facts(plan: Plan, *, trained: bool) -> dict[str, Any]:
    """The settings that a later attempt has to repeat. The data is compared by its content."""
    free = _NO_PART_OF_THE_RESULT + (() if trained else _OPEN_UNTIL_TRAINED)
    return {flag(name): value for name, value in vars(plan).items() if name not in free}


def _fingerprint(target: Llama) -> str:
    """A row of every weight tells a model from its fine-tunes."""
    rows = jax.jit(lambda model: [leaf[-1] if leaf.ndim > 1 else leaf for leaf in jax.tree.leaves(model)])(target)
    return digest([_settings_of(target.config), *jax.device_get(rows)])


def _settings_of(config: Any) -> Any:
    """Without the fields that have their defaults, so that a run still resumes after a release has added one."""
    if not dataclasses.is_dataclass(config):
        return config
    values = {field: getattr(config, field.name) for field in dataclasses.fields(config)}
    return [(field.name, _settings_of(value)) for field, value in values.items() if value != field.default]
