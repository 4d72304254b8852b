"""Group Relative Policy Optimization on a tiny model, which learns to say even tokens."""

import functools

import jax
import jax.numpy as jnp
import optax

from specjax import LlamaConfig, decode, random_model, token_logprobs

GROUP, NEW_TOKENS, STEPS, CLIP = 16, 8, 30, 0.2

config = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_layers=1, num_heads=4, num_kv_heads=2, head_dim=16
)
weights = random_model(config, jnp.float32)  # the optimiser needs float32, and the policy runs in bfloat16
optimiser = optax.adam(3e-3)
prompts, lengths = decode.pad_prompts([[1, 2, 3]] * GROUP + [[4, 5, 6]] * GROUP)


def policy(weights):
    return jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), weights)


@functools.partial(jax.jit, compiler_options=decode.COMPILER_OPTIONS)
def step(weights, moments, key):
    sampling = decode.Sampling.create(len(prompts), temperature=1.0, seed=key)
    out = decode.generate(
        policy(weights), prompts, lengths, max_tokens=NEW_TOKENS, drafter=decode.NGram(), sampling=sampling, logprobs=0
    )
    rewards = jnp.mean(out.tokens % 2 == 0, axis=1).reshape(-1, GROUP)
    advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-6)
    advantages = advantages.reshape(-1, 1)
    texts = jnp.concatenate([prompts, out.tokens], axis=1)

    def loss(weights):
        gap = token_logprobs(policy(weights), texts)[:, -NEW_TOKENS:] - out.logprobs.chosen
        ratio = jnp.exp(gap)
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
        return -gain.mean(), jnp.abs(gap).max()

    gradients, gap = jax.grad(loss, has_aux=True)(weights)
    changes, moments = optimiser.update(gradients, moments)
    return optax.apply_updates(weights, changes), moments, rewards.mean(), gap


moments = optimiser.init(weights)
for number in range(STEPS):
    weights, moments, reward, gap = step(weights, moments, jax.random.key(number))
    print(f"step {number}: reward {reward:.2f}, largest gap between rollout and training logprobs {gap}")
