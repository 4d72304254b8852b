"""Perplexity and top-1 agreement of quantized weights and quantized KV pages, against float32, on a text file.

The weights get the groups that they would on a GPU, wherever this runs.
"""

import argparse
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from tokenizers import Tokenizer

from specjax.checkpoint.folder import open_checkpoint
from specjax.kernels.device import device_profile, plan_for
from specjax.model.loading.kinds import load_model
from specjax.model.target import Target
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.pages import PAGE_SIZE

# The scheme of the weights, and the dtype of the pool.
ROWS = {
    "int8": ("int8", None),
    "fp8": ("fp8", None),
    "int4": ("int4", None),
    "kv-int8": (None, jnp.int8),
    "kv-fp8": (None, jnp.float8_e4m3fn),
}


def score(model: Target, kv_dtype: DTypeLike | None, passages: Int[np.ndarray, "B T"]) -> tuple[np.ndarray, np.ndarray]:
    """The loss of each token but a passage's first, and the token that the model would have put there."""
    model = model.configured(kv_dtype=kv_dtype and jnp.dtype(kv_dtype).name)
    length, results = passages.shape[1] - 1, []
    pool, table = model.create_pool(1 + length // PAGE_SIZE, PAGE_SIZE), 1 + jnp.arange(length // PAGE_SIZE)[None]
    cache = PagedCache.extend(pool, table, "xla", prefix=jnp.array([0]), live=jnp.array([length]), mask=length)
    for tokens in passages:
        # Not jitted as a whole, so that one layer is compiled and not all.
        final, _, _ = model(tokens[None, :-1], jnp.arange(length)[None], cache)
        results.append(jax.device_get(sample_and_accept(model, final[0], tokens[1:])))
    losses, choices = zip(*results, strict=True)
    return np.concatenate(losses), np.concatenate(choices)


@jax.jit
def sample_and_accept(model: Target, final: Float[Array, "T H"], wanted: Int[Array, " T"]) -> tuple[Array, Array]:
    logprobs = jax.nn.log_softmax(model.logits(final))
    return -jnp.take_along_axis(logprobs, wanted[:, None], axis=1)[:, 0], logprobs.argmax(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file, which is read from its start")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument(
        "--length", type=int, default=512, help=f"tokens scored in a passage, a multiple of {PAGE_SIZE}"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    if options.passages < 1 or options.length < 1 or options.length % PAGE_SIZE:
        parser.error(f"--passages must be positive, and --length a positive multiple of {PAGE_SIZE}")

    checkpoint, needed = open_checkpoint(options.model), options.passages * (options.length + 1)
    ids = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(options.text.read_text("utf-8")).ids
    if len(ids) < needed:
        parser.error(f"{options.text} has {len(ids)} tokens, and {needed} are needed")
    passages = np.reshape(ids[:needed], (options.passages, -1))

    exact_losses, exact_choices = score(load_model(checkpoint, "float32"), None, passages)
    print("| | Perplexity | Change | Top-1 agreement |\n|---|---|---|---|")
    print(f"| float32 | {np.exp(exact_losses.mean()):.3f} | | |", flush=True)
    for row in options.rows:
        scheme, kv_dtype = ROWS[row]
        here = device_profile()
        plan_for(dataclasses.replace(here, platform="gpu"))
        model = load_model(checkpoint, "float32", quantization=scheme)
        plan_for(here)
        losses, choices = score(model, kv_dtype, passages)
        extra = losses - exact_losses
        change, error = np.expm1(extra.mean()), np.exp(extra.mean()) * extra.std() / np.sqrt(extra.size)
        figures = f"{np.exp(losses.mean()):.3f} | {change:+.2%} ± {error:.2%} | {np.mean(choices == exact_choices):.1%}"
        print(f"| {row} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
