"""`specjax train`."""

from pathlib import Path
from typing import Annotated

import typer

from specjax.cli import common
from specjax.cli.common import option
from specjax.cli.failures import interruptible
from specjax.errors import TrainingError
from specjax.terminal import show
from specjax.train.settings import Settings


def train(
    target: common.Model,
    out: Annotated[Path, option("The folder to write. The same command resumes a run that was cut short.")],
    revision: common.Revision = None,
    kind: Annotated[str, option("eagle3, medusa, dflash or dspark.")] = Settings.kind,
    data: Annotated[list[Path] | None, option("Conversations, prompts or text: a file or a folder.", False)] = None,
    prompts: Annotated[list[Path] | None, option("A file of prompts for the target to answer.", False)] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template to prompts.")] = False,
    examples: Annotated[int | None, option("The most answers that the target writes.", False)] = None,
    temperature: Annotated[float, option("At which the target answers.")] = Settings.temperature,
    max_length: Annotated[int | None, option("The longest example, in tokens.", "2048; 256 on a CPU")] = None,
    minutes: Annotated[float | None, option("Fit the whole job, data included, into this time.", False)] = None,
    epochs: Annotated[int | None, option("The most passes over the data.", "4; 100 with --minutes")] = None,
    depth: Annotated[int | None, option("How many drafts in a row it learns.", "5, a block 7; 3 on a CPU")] = None,
    draft_vocab: Annotated[
        int | None, option("How many tokens it can draft.", "32000; 8192 on a CPU; all for a block")
    ] = None,
    batch_size: Annotated[int | None, option("Examples at once, over all devices.", "by tokens")] = None,
    accumulate: Annotated[int, option("Batches in each step.")] = Settings.accumulate,
    learning_rate: Annotated[float, option("Muon's peak rate.")] = Settings.learning_rate,
    seed: Annotated[int, option("For the data, its order and the first weights.")] = Settings.seed,
    dtype: Annotated[str, option("float32, bfloat16, or auto: bfloat16, but float32 on a CPU.")] = Settings.dtype,
    trials: Annotated[int | None, option("Held-out prompts to decode at the end.", "32; 8 on a CPU")] = None,
    cache: Annotated[Path | None, option("Where answers and states are kept. Runs can share it.", "in --out")] = None,
    cache_states: Annotated[bool | None, option("Keep the target's states on disk.", "on a CPU")] = None,
    save_seconds: Annotated[float, option("The time between checkpoints.")] = Settings.save_seconds,
) -> None:
    """Train a drafter for a model. With no data, the model writes its own."""
    options = {name: value for name, value in locals().items() if name not in ("target", "out", "revision")}
    options.update(data=tuple(data or ()), prompts=tuple(prompts or ()))
    settings = Settings(**options)

    from specjax.train import job  # imports JAX, which `--help` and bad arguments should not wait for

    common.keep_compiled_programs()
    with interruptible():
        report = job.train(target, out, settings, revision=revision, progress=True)
    accuracy = ", ".join(f"{share:.1%}" for share in report.held_out_accuracy)
    print(f"{report.steps} steps in {report.minutes:.1f} minutes; held-out accuracy by depth {accuracy}")
    if report.arithmetic_share is not None:
        print(f"A step used {report.arithmetic_share:.0%} of the device's arithmetic")
    if report.tokens_per_round is not None:
        print(f"{report.tokens_per_round:.2f} tokens a round, over {report.decoded_tokens} greedy tokens")
    if report.shortfall:
        more = "more --minutes" if minutes else "more data or --epochs"
        raise TrainingError(
            f"The drafter has learnt too little to speed anything up: {report.shortfall}. Repeat the command with "
            f"{more}. It reuses the answers and the compiled programs, and until then {out} keeps this drafter."
        )
    show(f"Use it with --drafter {out}; the plot is {out / 'training.png'}")
