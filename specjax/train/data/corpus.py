"""All of a run's examples: those that were given, and as many of the target's own as there is time for."""

from collections.abc import Callable

import numpy as np

from specjax.checksums import digest
from specjax.errors import TrainingError
from specjax.model.target import Target
from specjax.text.tokenizer import Tokenizer
from specjax.train.data.cache import Cache
from specjax.train.data.examples import Example, Prompt
from specjax.train.data.generator import DataGenerator
from specjax.train.display import Display
from specjax.train.fitting.compiler import Compiler, wait_for
from specjax.train.run import Run
from specjax.train.settings import Plan, Settings, flag

_WRITING_SHARE = 0.42  # of what compiling leaves of --minutes
_MOST_EXAMPLES = 1 << 20


def gather(
    target: Target,
    tokenizer: Tokenizer,
    given: tuple[list[Example], list[Prompt]],
    plan: Plan,
    run: Run,
    cache: Cache,
    display: Display,
    compiler: Compiler,
    meanwhile: Callable[[], object],
) -> list[Example]:
    """If there are answers to write, `meanwhile` is called once their programs are first in line to compile."""
    has_files, (examples, prompts) = bool(plan.data or plan.prompts), given
    fitting = [prompt for prompt in prompts if 0 < len(prompt) < plan.max_length]
    for name in ("examples", "temperature", "raw") if has_files and not prompts else ():
        if getattr(plan, name) != getattr(Settings, name):
            raise TrainingError(f"{flag(name)} is for what the target writes, and this data has no prompts to answer")
    if fitting or not has_files:
        # Shuffled, so that if time runs out the answers still cover the whole file.
        shuffled = [fitting[index] for index in np.random.default_rng(plan.seed).permutation(len(fitting))]
        generator = DataGenerator(target, tokenizer, plan, shuffled, cache)
        examples = examples + _written(generator, run, display, compiler, meanwhile)

    useful = [cut for example in examples if (cut := example.cut(plan.max_length)).is_useful]
    if skipped := len(prompts) - len(fitting) + len(examples) - len(useful):
        display.say(f"Left out {skipped} with nothing to learn in their first {plan.max_length} tokens (--max-length)")
    if len(useful) < 2:
        raise TrainingError(f"The data gives {len(useful)} examples of at most {plan.max_length} tokens; it takes 2")
    if (top := max(example.tokens.max() for example in useful)) >= target.config.vocab_size:
        raise TrainingError(f"The tokenizer gives the id {top}, and the target has {target.config.vocab_size} tokens")
    run.insist(**{"digest of the data": digest(part for e in useful for part in (e.tokens, e.taught))})
    return useful


def _written(
    generator: DataGenerator, run: Run, display: Display, compiler: Compiler, meanwhile: Callable[[], object]
) -> list[Example]:
    plan = generator.plan
    default = _MOST_EXAMPLES if plan.minutes or generator.prompts else 1024 if plan.on_cpu else 16_384
    key = f"written {generator.name} {plan.examples}"  # once writing has ended, later attempts take as many again
    wanted = run.notes.get(key) or min(plan.examples or default, len(generator.prompts) or _MOST_EXAMPLES)
    examples = [example for batch in generator.cached() for example in batch]
    if examples:
        display.say(f"Reusing {min(len(examples), wanted)} answers from {generator.cache.folder.parent}")

    until = np.inf if key in run.notes else _WRITING_SHARE * run.budget
    if len(examples) < wanted and (not examples or run.seconds < until):
        display.say("Compiling")
        began = run.seconds
        programs = generator.warm_up(compiler, len(examples), wanted)
        meanwhile()
        wait_for(programs)
        until += (1 - _WRITING_SHARE) * (run.seconds - began)
        _write(generator, examples, wanted, until, run, display)
    run.note(**{key: min(len(examples), wanted)})
    return examples[:wanted]


def _write(
    generator: DataGenerator, examples: list[Example], wanted: int, until: float, run: Run, display: Display
) -> None:
    """Add to `examples`."""
    started = run.seconds
    tokens = sum(example.taught.sum() for example in examples)
    last = 0.0
    with display.bar("Writing") as show:
        # A batch starts if at least half of it should fit.
        while len(examples) < wanted and (not examples or run.seconds + last / 2 < until):
            began = run.seconds
            batch = generator.cache.answers(generator.name, len(examples)) or generator.write(len(examples), wanted)
            last = run.seconds - began
            run.note()
            examples += batch
            tokens += sum(example.taught.sum() for example in batch)
            by_clock = (run.seconds - started) / max(until - started, 1e-9)
            show(min(max(len(examples) / wanted, by_clock), 1), f"{len(examples)} answers, {tokens} tokens")
