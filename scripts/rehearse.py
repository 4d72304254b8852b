"""Rehearse the whole product with no download: train a small Llama on a folder of text, train EAGLE-3 and Medusa
drafters for it, and time them against plain decoding on held-out prompts.

    python scripts/rehearse.py /usr/lib/python3.12 --glob '*.py' --out rehearsal

Each stage keeps its output in --out, so the same command resumes. --tiny checks the script on a CPU.
"""

import argparse
import dataclasses
import functools
import json
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from flax import nnx
from jax.stages import Compiled

from specjax import DrafterConfig, SpecjaxError, load_drafter
from specjax.bench.timing import Compiler
from specjax.cli.common import keep_compiled_programs
from specjax.decode import Drafter, Sampling, jit_generate
from specjax.engine.prompt_files import read_text
from specjax.engine.tokenizer import Tokenizer
from specjax.errors import RequestError, TrainingError
from specjax.model.checkpoint import load_model
from specjax.model.checkpoint.export import export_llama
from specjax.model.config import LlamaConfig
from specjax.model.layers import Block
from specjax.model.llama import Llama
from specjax.model.rope import Rotation
from specjax.train.attention import Causal
from specjax.train.job import train
from specjax.train.optimiser import optimiser, rate_share
from specjax.train.recipe import cast
from specjax.train.settings import Settings

MOST_CHARACTERS, TOKENIZER_CHARACTERS = 120_000_000, 10_000_000
PRETRAINING_SHARE, PRETRAINING_RATE = 0.2, 0.01
# Trees as `--drafter` spells them. All are reported, so that none is chosen by its result.
TREES = ("eagle3,depth=4,top_k=4,tree_size=16", "eagle3,depth=6,top_k=6,tree_size=32", "medusa")


@dataclasses.dataclass(frozen=True)
class Size:
    vocab: int
    width: int
    layers: int
    length: int  # of a training sequence. A prompt is a quarter of it, and a timed output half
    rows: int  # in a batch of the target's training
    answers_a_minute: int
    prompts: int

    def config(self) -> LlamaConfig:
        """Deep and narrow: at this scale a layer's time is that of its launches, whatever its width."""
        return LlamaConfig(
            vocab_size=self.vocab,
            hidden_size=self.width,
            intermediate_size=3 * self.width,
            num_layers=self.layers,
            num_heads=self.width // 64,
            num_kv_heads=self.width // 128,
            head_dim=64,
            max_positions=self.length,
            norm_eps=1e-5,
            tie_embeddings=True,
        )


FULL = Size(vocab=8192, width=512, layers=32, length=512, rows=32, answers_a_minute=768, prompts=12)
TINY = Size(vocab=512, width=128, layers=2, length=64, rows=8, answers_a_minute=64, prompts=2)


def tokenise(folder: Path, pattern: str, size: Size, out: Path) -> None:
    """Whole files are held out. No token marks a file's end, so every output has its full length."""
    from transformers import PreTrainedTokenizerFast

    paths = sorted(path for path in folder.rglob(pattern) if path.is_file())
    texts: dict[str, None] = {}
    total = skipped = 0
    for index in np.random.default_rng(0).permutation(len(paths)):
        try:
            texts[text := read_text(paths[index])] = None  # a file's copy must not end up on the other side
            total += len(text)
        except RequestError:
            skipped += 1
        if total > MOST_CHARACTERS:
            break
    held_out, training = list(texts)[::20], [text for index, text in enumerate(texts) if index % 20]
    if min(sum(map(len, part)) for part in (held_out, training)) < 20 * size.length * size.prompts:
        raise RequestError(f"{folder} has too little text in files named {pattern}")

    tokenizer, byte_level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size.vocab, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(training[:: 1 + total // TOKENIZER_CHARACTERS], trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(out / "target")
    for name, part in (("training", training), ("held-out", held_out)):
        ids = [np.array(encoding.ids, np.int32) for encoding in tokenizer.encode_batch_fast(part)]
        np.save(out / "partial.npy", np.concatenate(ids))
        (out / "partial.npy").replace(out / f"{name}.npy")
    print(f"Text: {len(texts)} files, {total / 1e6:.1f}M characters; {skipped} files that are not text were left out")


def stacked_loss(model: Llama, tokens: jax.Array) -> jax.Array:
    """The model's one layer holds all of them, stacked: a scan compiles in the time of one."""
    model, inputs = cast(model, jnp.dtype(jnp.bfloat16)), tokens[:, :-1]
    rotation = Rotation.at(jnp.arange(inputs.shape[1])[None], model.config.rope, model.config.head_dim)
    x, _ = jax.lax.scan(
        lambda x, layer: (layer(x, rotation, Causal(), 0)[0], None), model.embedding.lookup(inputs), model.layers[0]
    )
    return optax.softmax_cross_entropy_with_integer_labels(model.logits(model.norm(x)), tokens[:, 1:]).mean()


def stacked_optimiser(model: Llama) -> optax.GradientTransformation:
    return optimiser(["matrix" if leaf.ndim == 3 else "table" for leaf in jax.tree.leaves(model)])


@functools.partial(jax.jit, static_argnames="config")
def stacked_model(config: LlamaConfig) -> tuple[Llama, optax.OptState]:
    model = Llama(dataclasses.replace(config, num_layers=1), rngs=nnx.Rngs(0))
    keys = jax.random.split(jax.random.key(1), config.num_layers)
    model.layers[0] = jax.vmap(lambda key: Block(config, jnp.float32, nnx.Rngs(key)))(keys)
    return model, stacked_optimiser(model).init(jax.tree.leaves(model))


@functools.partial(jax.jit, donate_argnames=("model", "moments"))
def pretraining_step(model: Llama, moments: Any, tokens: jax.Array, rate: float) -> tuple[Llama, Any, jax.Array]:
    loss, gradients = jax.value_and_grad(stacked_loss)(model, tokens)
    changes, moments = stacked_optimiser(model).update(jax.tree.leaves(gradients), moments)
    leaves = [leaf - rate * change for leaf, change in zip(jax.tree.leaves(model), changes, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(model), leaves), moments, loss


def windows(ids: np.ndarray, count: int, length: int, seed: int) -> np.ndarray:
    return ids[np.random.default_rng(seed).integers(len(ids) - length, size=(count, 1)) + np.arange(length)]


def pretrain(training: np.ndarray, held_out: np.ndarray, size: Size, seconds: float, folder: Path) -> None:
    config, shape = size.config(), (size.rows, size.length + 1)
    model, moments = stacked_model(config)
    model, moments, loss = pretraining_step(model, moments, windows(training, *shape, 0), 0.0)
    began, steps = time.monotonic(), 0
    while (progress := (time.monotonic() - began) / seconds) < 1:
        steps, rate, previous = steps + 1, PRETRAINING_RATE * rate_share(progress), loss
        model, moments, loss = pretraining_step(model, moments, windows(training, *shape, steps), rate)
        if not np.isfinite(float(previous)):  # waiting for the step before keeps the device busy
            raise TrainingError(f"The target's loss is not finite at step {steps - 1}")
        if steps % 200 == 0:
            print(f"  step {steps}, {progress:.0%}: loss {float(previous):.3f}")
    model, _, unseen = pretraining_step(model, moments, windows(held_out, *shape, 0), 0.0)
    seen = steps * size.rows * size.length
    print(f"Target: {seen / 1e6:.1f}M tokens, of {len(training) / 1e6:.1f}M; loss {loss:.2f}, held out {unseen:.2f}")

    model = cast(jax.device_get(model), jnp.dtype(jnp.bfloat16))
    model.config = config
    model.layers = nnx.List([jax.tree.map(lambda x, n=n: x[n], model.layers[0]) for n in range(size.layers)])
    export_llama(model, folder)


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


def arguments(target: Llama, drafter: Drafter | None, prompt: np.ndarray, temperature: float, seed: int) -> Any:
    sampling = Sampling.create(1, temperature=temperature, seed=seed)
    return (target, jnp.asarray(prompt[None]), jnp.array([len(prompt)])), {"drafter": drafter, "sampling": sampling}


def repetition(outputs: np.ndarray) -> float:
    """The share of 4-grams that occurred earlier in the same output."""
    grams = np.lib.stride_tricks.sliding_window_view(outputs, 4, axis=1)
    return float(np.mean([1 - len(np.unique(row, axis=0)) / len(row) for row in grams]))


def benchmark(target: Llama, programs: dict[str, tuple[Drafter | None, Future]], prompts: np.ndarray) -> list[dict]:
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
    try:
        rehearse(options.text, options.glob, TINY if options.tiny else FULL, options.minutes, options.out)
    except SpecjaxError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
