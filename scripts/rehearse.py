"""Rehearse the whole product with no download: train a small Llama on a folder of text, train EAGLE-3 and Medusa
drafters for it, and time them against plain decoding on held-out prompts.

    python scripts/rehearse.py /usr/lib/python3.12 --glob '*.py' --out rehearsal

Each stage keeps its output in --out, so the same command resumes. --tiny checks the script on a CPU.
"""

import argparse
import dataclasses
import json
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from rehearsal_target import Size, pretrain, tokenise, windows

from specjax import DrafterConfig, SpecjaxError, load_drafter
from specjax.bench.measure.timing import Compiler
from specjax.bench.results.summary import repeated_4_grams
from specjax.cli.common import keep_compiled_programs
from specjax.cli.failures import reported
from specjax.decode import Drafter, Sampling, jit_generate
from specjax.model.loading.kinds import load_model
from specjax.model.target import Target
from specjax.text.tokenizer import Tokenizer
from specjax.train.job import train
from specjax.train.settings import Settings

PRETRAINING_SHARE = 0.2
# Trees as `--drafter` spells them. All are reported, so that none is chosen by its result.
TREES = ("eagle3,depth=4,top_k=4,tree_size=16", "eagle3,depth=6,top_k=6,tree_size=32", "medusa")
FULL = Size(vocab=8192, width=512, layers=32, length=512, rows=32, answers_a_minute=768, prompts=12)
TINY = Size(vocab=512, width=128, layers=2, length=64, rows=8, answers_a_minute=64, prompts=2)


def train_drafter(kind: str, training: np.ndarray, size: Size, minutes: float, out: Path) -> None:
    """The amount of work is fixed and not the time, which compiling could use up."""
    if not (path := out / "prompts.json").exists():
        starts = windows(training, max(round(size.answers_a_minute * minutes), 2), size.length // 5, seed=2**31)
        tokenizer = Tokenizer.of(out / "target")
        # A character that was cut in two comes back longer, and a wider batch would compile again.
        texts = tokenizer.backend.decode_batch(starts.tolist())
        path.write_text(json.dumps([text for text in texts if len(tokenizer.encode(text)) <= size.length // 4]))
    settings = Settings(
        kind=kind,
        prompts=(path,),
        max_length=size.length,
        batch_size=size.rows // 2,
        epochs=4 if kind == "eagle3" else 1,
        dtype="bfloat16",
        trials=0,
        cache=out / "cache",
    )
    report = train(out / "target", out / kind, settings, progress=True)
    print(f"{kind}: held-out accuracy by depth", *(f"{share:.0%}" for share in report.held_out_accuracy))


def arguments(target: Target, drafter: Drafter | None, prompt: np.ndarray, temperature: float, seed: int) -> Any:
    sampling = Sampling.create(1, temperature=temperature, seed=seed)
    return (target, jnp.asarray(prompt[None]), jnp.array([len(prompt)])), {"drafter": drafter, "sampling": sampling}


def repetition(outputs: np.ndarray) -> float:
    """The share of 4-grams that occurred earlier in the same output."""
    return sum(map(repeated_4_grams, outputs.tolist())) / outputs[:, 3:].size


def benchmark(target: Target, programs: dict[str, tuple[Drafter | None, Future]], prompts: np.ndarray) -> list[dict]:
    """One prompt at a time, and each call timed whole, with its prefill."""
    rows = []
    for temperature in (0.0, 0.7):
        for name, (drafter, compiling) in programs.items():
            program: Compiled = compiling.result()[0]
            calls = [arguments(target, drafter, prompt, temperature, seed) for seed, prompt in enumerate(prompts)]
            jax.block_until_ready(program(*calls[0][0], **calls[0][1]))
            began = time.perf_counter()
            outputs = [jax.block_until_ready(program(*args, **options)) for args, options in calls]
            seconds = time.perf_counter() - began
            tokens = np.concatenate([output.tokens for output in outputs])
            if (tokens < 0).any():
                raise SpecjaxError(f"{name} stopped early, with the statuses {[int(o.status[0]) for o in outputs]}")
            if drafter is None:
                plain_seconds = seconds
            row = {
                "drafter": name,
                "temperature": temperature,
                "backend": outputs[0].backend,
                "tokens_per_s": round(tokens.size / seconds),
                "speed_up": round(plain_seconds / seconds, 2),
                "tokens_per_round": round(tokens.size / sum(int(output.counts.rounds[0]) for output in outputs), 2),
                "repeated_4_grams": round(repetition(tokens), 3),
            }
            print(", ".join(f"{key} {value}" for key, value in row.items()))
            rows.append(row)
    return rows


def rehearse(text: Path, pattern: str, size: Size, minutes: float, out: Path) -> None:
    began = time.monotonic()

    def stage(name: str) -> None:
        print(f"[{time.monotonic() - began:.0f} s] {name}")

    if not (out / "held-out.npy").exists():
        tokenise(text, pattern, size, out)
    training, held_out = np.load(out / "training.npy"), np.load(out / "held-out.npy")
    if not (out / "target" / "config.json").exists():
        stage("Training the target")
        pretrain(training, held_out, size, PRETRAINING_SHARE * 60 * minutes, out / "target")
    target = load_model(out / "target")
    prompts, real = np.split(windows(held_out, size.prompts, 3 * size.length // 4, seed=1), [size.length // 4], axis=1)

    programs = {}
    with Compiler() as compiler:  # each decoding program compiles while the next drafter trains

        def prepare(name: str, drafter: Drafter | None) -> None:
            args, options = arguments(target, drafter, prompts[0], 0.0, 0)
            programs[name] = drafter, compiler.compile(jit_generate.lower(*args, max_tokens=real.shape[1], **options))

        prepare("plain", None)
        for kind in ("eagle3", "medusa"):
            stage(f"Training {kind}")
            train_drafter(kind, training, size, minutes, out)
            for tree in TREES:
                if (config := DrafterConfig.parse(tree)).source == kind:
                    prepare(tree, load_drafter(dataclasses.replace(config, source=out / kind), target))
        stage("Compiling")

    facts = {
        "device": jax.devices()[0].device_kind,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(target)),
        "layers": target.config.num_layers,
        "repeated_4_grams_in_real_text": round(repetition(real), 3),
    }
    stage(
        f"Timing {len(prompts)} held-out prompts of {prompts.shape[1]} tokens, {real.shape[1]} more for each; {facts}"
    )
    (out / "results.json").write_text(json.dumps(facts | {"rows": benchmark(target, programs, prompts)}, indent=2))
    stage(f"Wrote {out / 'results.json'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a folder of text files")
    parser.add_argument("--glob", default="*", help="which files to read")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=6, help="about how long it takes on an H100")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    keep_compiled_programs()
    with reported():
        rehearse(options.text, options.glob, TINY if options.tiny else FULL, options.minutes, options.out)


if __name__ == "__main__":
    main()
