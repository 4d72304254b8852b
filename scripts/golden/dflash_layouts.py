"""Write tiny random DFlash drafters with the libraries that train them, and their logits, into tests/golden/dflash.

Needs torch, transformers, dflash 0.1.0, speculators 0.9.0, nvidia-modelopt 0.49.0 and DeepSpec (commit afdfa7c). The
tests need only what this writes.
"""

import copy
import shutil
from typing import Any
from unittest import mock

import dflash.model as z_lab
import modelopt.torch.speculative as modelopt
import numpy as np
import torch
from common import GOLDEN_ROOT, randomised
from deepspec.modeling.dspark.common import extract_context_feature
from deepspec.modeling.dspark.qwen3.config import build_draft_config
from deepspec.modeling.dspark.qwen3.modeling import Qwen3DSparkModel
from omegaconf import OmegaConf
from speculators.models import dflash as speculators
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3Config

GOLDEN = GOLDEN_ROOT / "dflash"
VOCABULARY, BLOCK, MASK, LENGTH = 48, 4, 45, 28
ANCHORS = [14, 15, 19]  # the position of the newest token in three successive rounds
SHAPE: dict[str, Any] = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
LAYERS: dict[str, Any] = SHAPE | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 50.0}
SLIDING: dict[str, Any] = {
    "use_sliding_window": True,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention"],
}

Z_LAB: dict[str, dict[str, Any]] = {
    "z-lab": {"block_size": BLOCK, "dflash_config": {"mask_token_id": MASK}},
    "z-lab-variants": SLIDING
    | {
        "attention_bias": True,
        "dflash_config": {
            "block_size": BLOCK,
            "mask_token_id": MASK,
            "target_layer_ids": [5, 0, 2],
            "input_embedding_scale": 2.0,
            "output_multiplier": 1.5,
            "final_logit_softcapping": 3.0,
        },
    },
    "z-lab-two-sided-window": SLIDING | {"is_causal": False, "block_size": BLOCK, "mask_token_id": MASK},
}
SPECULATORS: dict[str, tuple[Any, dict[str, Any]]] = {
    "speculators": (LlamaConfig(**LAYERS), {"draft_vocab_size": VOCABULARY}),
    "speculators-variants": (Qwen3Config(**LAYERS | SLIDING), {"draft_vocab_size": 16, "sample_from_anchor": True}),
}
MODEL_OPTIMIZER: dict[str, dict[str, Any]] = {
    "modelopt-causal": {"dflash_draft_attention": "causal"},
    "modelopt-window": {"dflash_swa_window_size": 5},
}


def run_z_lab(name: str, target: Any, tokens: torch.Tensor, states: list[torch.Tensor]) -> torch.Tensor:
    """The calls that `dflash_generate` makes, with its cache carried from block to block."""
    config = Qwen3Config(**LAYERS | Z_LAB[name] | {"num_target_layers": target.config.num_hidden_layers})
    model = randomised(z_lab.DFlashDraftModel(config))
    model.save_pretrained(GOLDEN / name)
    features = z_lab.extract_context_feature(states, model.target_layer_ids)
    scale = z_lab._draft_value(config, "input_embedding_scale", 1.0)
    cache, blocks = z_lab._make_cache(config), []
    for start, anchor in zip([0, *ANCHORS], ANCHORS, strict=False):
        block = torch.tensor([[tokens[0, anchor], *[MASK] * (BLOCK - 1)]])
        final = model(
            target_hidden=features[:, start:anchor],
            noise_embedding=z_lab._raw_input_embeddings(target, block, scale),
            position_ids=torch.arange(start, anchor + BLOCK)[None],
            past_key_values=cache,
            use_cache=True,
        )
        z_lab._crop_to(cache, anchor)
        blocks.append(model.compute_logits(final[0, 1:], target.lm_head))
    return torch.stack(blocks)


def run_speculators(name: str, target: Any, tokens: torch.Tensor, states: list[torch.Tensor]) -> torch.Tensor:
    """Its training pass, which runs the blocks side by side, with our anchors in place of random ones."""
    layers, settings = SPECULATORS[name]
    layers._attn_implementation = "eager"
    config = speculators.DFlashSpeculatorConfig(
        transformer_layer_config=layers,
        block_size=BLOCK,
        mask_token_id=MASK,
        aux_hidden_state_layer_ids=[0, 4],
        **settings,
    )
    model, ids = randomised(speculators.DFlashDraftModel(config)), torch.arange(VOCABULARY)
    model.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    if model.use_draft_vocab:
        ids = torch.randperm(VOCABULARY)[: config.draft_vocab_size].sort().values
        model.load_vocab_mappings(torch.isin(torch.arange(VOCABULARY), ids), ids - torch.arange(len(ids)))
    else:
        model.lm_head.weight.copy_(target.lm_head.weight)
    model.save_pretrained(GOLDEN / name)
    (GOLDEN / name / "config.py").unlink()  # a copy of the library's own source

    features = torch.cat([states[layer] for layer in model.target_layer_ids], dim=-1)
    anchors = torch.tensor(ANCHORS), torch.ones(len(ANCHORS), dtype=torch.bool)
    with mock.patch.object(speculators.core, "select_anchors", return_value=anchors):
        ones = torch.ones_like(tokens)
        _, logits, *_ = model._backbone_forward(features, tokens, ones, states[-1], ones, max_anchors=len(ANCHORS))
    blocks = torch.full((len(ANCHORS), BLOCK, VOCABULARY), -torch.inf)
    blocks[..., ids] = logits.reshape(len(ANCHORS), BLOCK, -1)
    return blocks if config.sample_from_anchor else blocks[:, 1:]


def run_deepspec(target: Any, tokens: torch.Tensor, states: list[torch.Tensor]) -> torch.Tensor:
    """DFlash is its DSpark with both heads switched off. Every slot drafts, as in its evaluator."""
    settings = {"block_size": BLOCK, "num_draft_layers": 2, "target_layer_ids": [-1, 1, 4], "mask_token_id": MASK}
    settings |= {"num_anchors": 4, "markov_rank": 0, "confidence_head_alpha": 0.0}
    described = Qwen3Config(**LAYERS | {"num_hidden_layers": target.config.num_hidden_layers})
    config = build_draft_config(described, OmegaConf.create(settings))
    config._attn_implementation = "eager"
    model = randomised(Qwen3DSparkModel(config))
    model.initialize_embeddings_and_head(embed_tokens=target.model.embed_tokens, lm_head=target.lm_head)
    model.save_pretrained(GOLDEN / "deepspec")
    features = extract_context_feature(states, model.target_layer_ids)
    blocks = []
    for anchor in ANCHORS:
        final = model._forward_backbone(
            target_hidden_states=features[:, :anchor],
            noise_embedding=model.embed_tokens(torch.tensor([[tokens[0, anchor], *[MASK] * (BLOCK - 1)]])),
            position_ids=torch.arange(anchor + BLOCK)[None],
        )
        blocks.append(model.compute_logits(final[0]))
    return torch.stack(blocks)


def run_model_optimizer(name: str, target: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The calls that `pseudo_speculative_generate` makes, with our token in place of the target's."""
    architecture = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 24}
    settings = {"dflash_block_size": BLOCK, "dflash_mask_token_id": MASK, "dflash_architecture_config": architecture}
    model = modelopt.convert(copy.deepcopy(target), [("dflash", settings | MODEL_OPTIMIZER[name])]).eval()
    randomised(model.dflash_module)
    model.get_exporter().export(GOLDEN / name)
    blocks = []
    for anchor in ANCHORS:
        _, states = model._generation_base(tokens[:, :anchor])
        blocks.append(target.lm_head(model._draft_block(tokens[:, anchor : anchor + 1], states)[0, 1:]))
    return torch.stack(blocks)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(GOLDEN, ignore_errors=True)
    target = randomised(LlamaForCausalLM(LlamaConfig(**SHAPE, num_hidden_layers=6)))
    target.save_pretrained(GOLDEN / "target")
    tokens = torch.randint(VOCABULARY, (1, LENGTH))
    states = target(tokens, output_hidden_states=True).hidden_states

    logits = {name: run_z_lab(name, target, tokens, states) for name in Z_LAB}
    logits |= {name: run_speculators(name, target, tokens, states) for name in SPECULATORS}
    logits["deepspec"] = run_deepspec(target, tokens, states)
    logits |= {name: run_model_optimizer(name, target, tokens) for name in MODEL_OPTIMIZER}
    np.savez(GOLDEN / "expected.npz", tokens=tokens[0], anchors=ANCHORS, **logits)


if __name__ == "__main__":
    main()
