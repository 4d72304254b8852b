"""Write tiny random checkpoints with transformers, and the logits it gives for them, into tests/golden/llama.

Needs torch and transformers. The tests need only what this writes.
"""

import copy
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import GOLDEN_ROOT, LLAMA3_ROPE, randomised
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

GOLDEN = GOLDEN_ROOT / "llama"
SHAPE: dict[str, Any] = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
YARN_OPTIONS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "betas": {"beta_fast": 8, "beta_slow": 2},
    "not truncated": {"truncate": False},
    "equal betas": {"beta_fast": 4, "beta_slow": 4, "truncate": False},
    "attention factor": {"attention_factor": 0.8, "mscale": 2.0, "mscale_all_dim": 1.0},
    "both mscales": {"mscale": 2.0, "mscale_all_dim": 0.7},
    "zeros": {"mscale": 2.0, "mscale_all_dim": 0, "beta_fast": 0},
    "implied factor": {"factor": None},
    "implied original context": {"original_max_position_embeddings": None},
    "blend starts before the first pair": {"original_max_position_embeddings": 64},
    "blend ends after the last pair": {"rope_theta": 8.0},
}
SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
LENGTH = 24

Saver = Callable[[LlamaForCausalLM, Path], None]


def save_safetensors(model: LlamaForCausalLM, folder: Path) -> None:
    model.save_pretrained(folder)


def save_safetensors_shards(model: LlamaForCausalLM, folder: Path) -> None:
    model.save_pretrained(folder, max_shard_size="6KB")


# transformers no longer writes .bin files. It wrote them with `torch.save`, as these do.


def save_bin(model: LlamaForCausalLM, folder: Path) -> None:
    model.config.save_pretrained(folder)
    state = model.state_dict()
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = model.model.rotary_emb.inv_freq
    torch.save(with_views(state), folder / "pytorch_model.bin")


def save_legacy_bin_shards(model: LlamaForCausalLM, folder: Path) -> None:
    model.config.save_pretrained(folder)
    state = with_views(model.state_dict())
    index = {name: f"pytorch_model-0000{1 if '.layers.0.' in name else 2}-of-00002.bin" for name in state}
    for shard in set(index.values()):
        part = {name: tensor for name, tensor in state.items() if index[name] == shard}
        torch.save(part, folder / shard, _use_new_zipfile_serialization=False)
    contents = {"metadata": {"total_size": sum(tensor.nbytes for tensor in state.values())}, "weight_map": index}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(contents, indent=2) + "\n")


def with_views(state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The same values, with some transposed in memory, interleaved in one storage, or wrapped as parameters."""
    gate, up, down = (f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up", "down"))
    state[gate], state[up] = torch.stack([state[gate], state[up]], dim=1).unbind(dim=1)
    state[down] = state[down].T.contiguous().T
    state["model.norm.weight"] = torch.nn.Parameter(state["model.norm.weight"])
    return state


CASES: dict[str, tuple[torch.dtype, Saver, dict[str, Any]]] = {
    "plain": (torch.float32, save_safetensors, {}),
    "tied-llama3": (
        torch.bfloat16,
        save_safetensors,
        {
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "tie_word_embeddings": True,
            "rope_parameters": LLAMA3_ROPE,
        },
    ),
    "sharded-biases": (
        torch.float16,
        save_safetensors_shards,
        {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01, "rope_parameters": LINEAR_ROPE},
    ),
    "bin-tied": (torch.bfloat16, save_bin, {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "bin-float32": (torch.float32, save_bin, {}),
    "bin-legacy-sharded": (torch.float16, save_legacy_bin_shards, {}),
    "qwen2": (
        torch.bfloat16,
        save_safetensors,
        {"model_type": "qwen2", "hidden_size": 28, "num_attention_heads": 7, "num_key_value_heads": 1},
    ),
    "qwen3-yarn": (
        torch.bfloat16,
        save_safetensors,
        {"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 16, "rope_parameters": YARN_ROPE},
    ),
    "mistral": (
        torch.bfloat16,
        save_safetensors,
        {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": None},
    ),
    "mistral-window": (
        torch.bfloat16,
        save_safetensors,
        {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": 5},
    ),
    "qwen2-window": (
        torch.bfloat16,
        save_safetensors,
        {"model_type": "qwen2", "num_key_value_heads": 1} | SECOND_LAYER_SLIDES,
    ),
}


@torch.no_grad()
def write_case(name: str, dtype: torch.dtype, save: Saver, settings: dict[str, Any]) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{"model_type": "llama"} | SHAPE | settings))
    folder = GOLDEN / name
    shutil.rmtree(folder, ignore_errors=True)
    save(randomised(model).to(dtype), folder)

    reloaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(reloaded.config.vocab_size, (1, LENGTH))
    np.savez(folder / "expected.npz", tokens=tokens.numpy(), logits=reloaded(tokens).logits.numpy())


def write_yarn() -> None:
    """The frequencies and the attention factor under each of YaRN's options, one case a line."""
    lines = []
    for name, options in YARN_OPTIONS.items():
        rope = YARN_ROPE | {"rope_theta": 10_000.0, "original_max_position_embeddings": 2048} | options
        rope = {key: value for key, value in rope.items() if value is not None or key == "factor"}
        settings: dict[str, Any] = {"head_dim": 32, "max_position_embeddings": 16_384, "rope_parameters": rope}
        rotary = LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(settings)))
        expected = {"frequencies": rotary.inv_freq.tolist(), "attention_factor": rotary.attention_scaling}
        lines.append(json.dumps({"name": name, "settings": settings} | expected) + "\n")
    (GOLDEN / "yarn.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write_yarn()
    for case, recipe in CASES.items():
        write_case(case, *recipe)
