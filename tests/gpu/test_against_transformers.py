"""A checkpoint that transformers saved at Llama-3.2-1B's shape, with random weights, through the Mosaic kernels."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import load_model
from specjax.decode import Tree
from specjax.paged_attention.attention import PagedCache
from tests.tiny_tokenizers import byte_level

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, and transformers' logits for a list of ids in a given dtype."""
    torch = pytest.importorskip("torch")
    import transformers

    rope = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "llama3", "rope_theta": 500_000.0, **rope},
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    byte_level().save_pretrained(folder)
    models = {"bfloat16": model, "float32": type(model).from_pretrained(folder, dtype=torch.float32).cuda()}

    @torch.no_grad()
    def logits(ids, dtype):
        return models[dtype](torch.tensor([list(ids)], device="cuda")).logits[0].float().cpu().numpy()

    return folder, logits


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_logits_of_a_prefill_and_a_tree_are_as_near_float32_as_transformers_own_bfloat16(saved):
    folder, theirs = saved
    random, length = np.random.default_rng(0), 300
    prompt, drafts = random.integers(128_256, size=length), random.integers(128_256, size=7)
    tree = Tree(jnp.array([drafts]), jnp.array([[0, 0, 0, 1, 2, 2, 5]]), jnp.array([7]), max_depth=3)
    path = [0, 2, 5, 6]

    @jax.jit
    def ours(model):
        table, zero, past = jnp.array([[4, 2, 5, 1, 3]]), jnp.array([0]), jnp.array([length])
        cache = PagedCache.extend(model.create_pool(6, 64), table, "mosaic", prefix=zero, live=past, mask=length)
        first, _, cache = model(jnp.array([prompt]), jnp.arange(length)[None], cache)
        cache = PagedCache.extend(cache.pool, table, "mosaic", prefix=past, live=tree.live, mask=tree.mask())
        second, _, _ = model(tree.tokens, length + tree.depths(), cache)
        return model.logits(first[0], "mosaic"), model.logits(second[0], "mosaic")[jnp.array(path)]

    exact, rounded = (np.split(theirs([*prompt, *drafts[path]], dtype), [length]) for dtype in ("float32", "bfloat16"))
    for found, exact_part, rounded_part in zip(jax.device_get(ours(load_model(folder))), exact, rounded, strict=True):
        print("relative error:", error(found, exact_part), "transformers' own:", error(rounded_part, exact_part))
        assert error(found, exact_part) < 1.25 * error(rounded_part, exact_part)
        assert error(found, rounded_part) < 2 * error(rounded_part, exact_part)


def test_the_command_generates_with_a_tree_and_parts_from_transformers_only_at_near_ties(saved):
    folder, theirs = saved
    options = ["--drafter", f"{folder},depth=3,top_k=3", "--temperature", "0", "--max-tokens", "64", "--no-adaptive"]
    command = [sys.executable, "-m", "specjax", "generate", str(folder), "Count to ten. " * 6, "--json", *options]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout)
    print(result["stats"])
    assert result["backend"] == "mosaic"
    assert result["stats"]["tokens_per_round"] > 1.5

    prompt, new = result["prompt_token_ids"], result["token_ids"]
    exact, rounded = (theirs(prompt + new, dtype)[len(prompt) - 1 : -1] for dtype in ("float32", "bfloat16"))
    shortfall = exact.max(axis=-1) - exact[np.arange(64), new]
    print("largest shortfall:", shortfall.max(), "rounding:", np.abs(rounded - exact).max())
    assert shortfall.max() <= np.abs(rounded - exact).max()
    assert np.mean(shortfall == 0) > 0.7
