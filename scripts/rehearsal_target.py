"""The target of `rehearse.py`: a tokenizer and a small Llama, trained from nothing on a folder of text."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from flax import nnx

from specjax.cache.none import NoCache
from specjax.errors import RequestError, TrainingError
from specjax.model.families.llama import Llama, LlamaConfig, llama_block
from specjax.model.layers.rope import Rotation
from specjax.model.saving import save_model
from specjax.text.prompt_files import read_text
from specjax.train.fitting.optimiser import optimiser, rate_share
from specjax.train.recipes.recipe import cast

MOST_CHARACTERS, TOKENIZER_CHARACTERS = 120_000_000, 10_000_000
PRETRAINING_RATE = 0.01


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
        lambda x, layer: (layer(x, rotation, NoCache(), 0)[0], None), model.embedding.lookup(inputs), model.layers[0]
    )
    return optax.softmax_cross_entropy_with_integer_labels(model.logits(model.norm(x)), tokens[:, 1:]).mean()


def stacked_optimiser(model: Llama) -> optax.GradientTransformation:
    return optimiser(["matrix" if leaf.ndim == 3 else "table" for leaf in jax.tree.leaves(model)])


@functools.partial(jax.jit, static_argnames="config")
def stacked_model(config: LlamaConfig) -> tuple[Llama, optax.OptState]:
    model = Llama(dataclasses.replace(config, num_layers=1), rngs=nnx.Rngs(0))
    keys = jax.random.split(jax.random.key(1), config.num_layers)
    model.layers[0] = jax.vmap(lambda key: llama_block(config, jnp.float32, nnx.Rngs(key)))(keys)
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
    save_model(model, folder)
