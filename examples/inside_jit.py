"""Sample inside your own `jax.jit`, and score the samples there, as a training step would."""

import functools

import jax
import jax.numpy as jnp

from specjax import LlamaConfig, decode, random_model

config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_layers=1, num_heads=4, num_kv_heads=2, head_dim=8
)
model = random_model(config, jnp.float32)  # or specjax.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@functools.partial(jax.jit, compiler_options=decode.COMPILER_OPTIONS)
def rollout(model, prompts, lengths, step):
    sampling = decode.Sampling.create(len(prompts), temperature=0.8, seed=step, sample=jnp.arange(len(prompts)))
    out = decode.generate(model, prompts, lengths, max_tokens=12, drafter=decode.NGram(), sampling=sampling)
    reward = jnp.sum((out.tokens >= 0) & (out.tokens % 2 == 0), axis=1) / out.lengths
    return out.tokens, reward


for step in range(2):
    tokens, reward = rollout(model, *decode.pad_prompts([[1, 2, 3], [4, 5]]), step)
    print(tokens.tolist(), reward.tolist())
