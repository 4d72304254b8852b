"""Write tiny random DSpark, DFlash2 and P-EAGLE drafters, and their logits, into tests/golden/block.

Needs torch, transformers, dflash 0.1.0, speculators 0.9.0, omegaconf, and DeepSpec (commit afdfa7c) on PYTHONPATH. The
tests need only what this writes. The logits are those along the chain that each drafter drafts greedily.
"""

import shutil
from typing import Any
from unittest import mock

import dflash.model as z_lab
import numpy as np
import torch
from common import GOLDEN_ROOT, randomised
from deepspec.modeling.dspark.common import extract_context_feature
from deepspec.modeling.dspark.qwen3.config import build_draft_config
from deepspec.modeling.dspark.qwen3.modeling import Qwen3DSparkModel
from omegaconf import OmegaConf
from speculators.models import dflash, dflash2, dspark, peagle
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3Config

GOLDEN = GOLDEN_ROOT / "block"
VOCABULARY, BLOCK, MASK, LENGTH, RANK = 48, 4, 45, 28, 12
ANCHORS = [14, 15, 19]  # the position of the newest token in three successive rounds
SHAPE: dict[str, Any] = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
LAYERS: dict[str, Any] = SHAPE | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8, "rope_theta": 50.0}
SLIDING: dict[str, Any] = {
    "use_sliding_window": True,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention"],
}
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": RANK, "selector_top_k": 6}

States = list[torch.Tensor]


def masked_block(tokens: torch.Tensor, anchor: int) -> torch.Tensor:
    return torch.tensor([[tokens[0, anchor], *[MASK] * (BLOCK - 1)]])


def spread(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Under the target's ids, with -inf for the other tokens."""
    return torch.full((*logits.shape[:-1], VOCABULARY), -torch.inf).scatter(-1, ids.expand_as(logits), logits)


def save_speculator(name: str, model: Any, target: Any) -> torch.Tensor:
    """It returns the target's id for each logit."""
    ids = torch.arange(VOCABULARY)
    if model.use_draft_vocab:
        ids = torch.randperm(VOCABULARY)[: model.config.draft_vocab_size].sort().values
        model.load_vocab_mappings(torch.isin(torch.arange(VOCABULARY), ids), ids - torch.arange(len(ids)))
    else:
        model.lm_head.weight.copy_(target.lm_head.weight)
    model.save_pretrained(GOLDEN / name)
    (GOLDEN / name / "config.py").unlink()  # a copy of the library's own source
    return ids


def run_deepspec(kind: str, target: Any, tokens: torch.Tensor, states: States) -> torch.Tensor:
    """The calls that its evaluator makes."""
    settings = {"block_size": BLOCK, "num_draft_layers": 2, "target_layer_ids": [1, 4], "mask_token_id": MASK}
    settings |= {"num_anchors": 4, "markov_rank": RANK, "markov_head_type": kind}
    settings |= {"confidence_head_alpha": 1.0, "confidence_head_with_markov": True}
    described = Qwen3Config(**LAYERS | {"num_hidden_layers": target.config.num_hidden_layers})
    config = build_draft_config(described, OmegaConf.create(settings))
    config._attn_implementation = "eager"
    model = randomised(Qwen3DSparkModel(config))
    model.initialize_embeddings_and_head(embed_tokens=target.model.embed_tokens, lm_head=target.lm_head)
    model.save_pretrained(GOLDEN / f"dspark-{kind}")
    features = extract_context_feature(states, model.target_layer_ids)
    blocks = []
    for anchor in ANCHORS:
        final = model._forward_backbone(
            target_hidden_states=features[:, :anchor],
            noise_embedding=model.embed_tokens(masked_block(tokens, anchor)),
            position_ids=torch.arange(anchor + BLOCK)[None],
        )
        base = model.compute_logits(final)
        _, logits = model.sample_draft_tokens(base, first_prev_token_ids=tokens[:, anchor], hidden_states=final)
        blocks.append(logits[0])
    return torch.stack(blocks)


def run_z_lab(target: Any, tokens: torch.Tensor, states: States) -> torch.Tensor:
    """The calls that `dflash_generate` makes. The selector keeps its scores to itself, and hands them to argmax."""
    options = DFLASH2 | {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": [0, 3]}
    options |= {"output_multiplier": 1.5, "final_logit_softcapping": 3.0}
    config = Qwen3Config(**LAYERS | SLIDING, is_causal=False, num_target_layers=6, dflash_config=options)
    model = randomised(z_lab.DFlash2DraftModel(config))
    model.save_pretrained(GOLDEN / "dflash2-z-lab")
    features = z_lab.extract_context_feature(states, model.target_layer_ids)
    cache = z_lab._make_cache(config)
    blocks = []
    for start, anchor in zip([0, *ANCHORS], ANCHORS, strict=False):
        final = model(
            target_hidden=features[:, start:anchor],
            noise_embedding=z_lab._raw_input_embeddings(target, masked_block(tokens, anchor), 1.0),
            position_ids=torch.arange(start, anchor + BLOCK)[None],
            past_key_values=cache,
            use_cache=True,
        )
        z_lab._crop_to(cache, anchor)
        with mock.patch.object(torch, "argmax", wraps=torch.argmax) as argmax:
            _, candidates, _ = model.propose(final[:, 1:], tokens[:, anchor], target.lm_head, 0.0)
        blocks.append(spread(torch.cat([call.args[0] for call in argmax.call_args_list]), candidates[0]))
    return torch.stack(blocks)


def run_speculators(name: str, target: Any, tokens: torch.Tensor, states: States) -> torch.Tensor:
    """Its training pass, with our anchors in place of random ones, and then its head from draft to draft."""
    layers = Qwen3Config(**LAYERS | SLIDING, attn_implementation="eager")
    shared = {"transformer_layer_config": layers, "block_size": BLOCK, "mask_token_id": MASK}
    shared |= {"aux_hidden_state_layer_ids": [0, 4]}
    if name.startswith("dspark"):
        model = dspark.DSparkDraftModel(dspark.DSparkSpeculatorConfig(**shared, draft_vocab_size=20, markov_rank=RANK))
    else:
        settings = DFLASH2 | {"conv_kernel_size": 3, "draft_vocab_size": VOCABULARY}
        model = dflash2.DFlash2DraftModel(dflash2.DFlash2SpeculatorConfig(**shared, **settings))
    randomised(model).embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    ids = save_speculator(name, model, target)

    features = torch.cat([states[layer] for layer in model.target_layer_ids], dim=-1)
    anchors = torch.tensor(ANCHORS), torch.ones(len(ANCHORS), dtype=torch.bool)
    ones = torch.ones_like(tokens)
    with mock.patch.object(dflash.core, "select_anchors", return_value=anchors):
        final, base, *_ = model._backbone_forward(features, tokens, ones, states[-1], ones, max_anchors=len(ANCHORS))
    final = final.reshape(len(ANCHORS), BLOCK, 1, -1)
    base = base.reshape(len(ANCHORS), BLOCK, 1, -1)

    previous = tokens[0, ANCHORS, None]
    steps = []
    for slot in range(0 if model.config.sample_from_anchor else 1, BLOCK):
        if name.startswith("dspark"):
            bias = model.markov_head.block_bias(prev_token_ids=previous, hidden_states=final[:, slot])
            steps.append(spread(base[:, slot] + bias, ids))
        else:
            candidates, scores = model.candidate_selector.select(base[:, slot], final[:, slot], previous)
            steps.append(spread(scores, candidates))
        previous = steps[-1].argmax(dim=-1)
    return torch.cat(steps, dim=1)


def run_peagle(name: str, settings: dict[str, Any], target: Any, tokens: torch.Tensor, states: States) -> torch.Tensor:
    """Its training pass, with every depth sampled at our anchors and nowhere else."""
    taps = [1, 2, 4]
    config = peagle.PEagleSpeculatorConfig(mask_token_id=MASK, eagle_aux_hidden_state_layer_ids=taps, **settings)
    model = randomised(peagle.PEagleDraftModel(config))
    ids = save_speculator(name, model, target)

    slots = LENGTH - 1  # slot t pairs the states at t with the token at t + 1
    last = torch.tensor(ANCHORS) - 1
    origins = torch.cat([torch.arange(slots), last.repeat_interleave(BLOCK - 1)])
    depths = torch.cat([torch.zeros(slots, dtype=torch.long), torch.arange(1, BLOCK).repeat(len(last))])
    features = torch.cat([states[tap] for tap in taps], dim=-1)[:, :-1]
    with (
        mock.patch.object(peagle.core, "generate_cod_sample_indices", return_value=(origins, depths)),
        mock.patch.object(peagle.core, "compute_metrics", return_value=(None, None)) as metrics,
    ):
        model(features, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), verifier_last_hidden_states=states[-1][:, 1:])
    logits = metrics.call_args.kwargs["logits"][0]
    return spread(torch.cat([logits[last, None], logits[slots:].reshape(len(last), BLOCK - 1, -1)], dim=1), ids)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(GOLDEN, ignore_errors=True)
    target = randomised(LlamaForCausalLM(LlamaConfig(**SHAPE, num_hidden_layers=6)))
    target.save_pretrained(GOLDEN / "target")
    tokens = torch.randint(VOCABULARY, (1, LENGTH))
    given = target, tokens, target(tokens, output_hidden_states=True).hidden_states

    logits = {f"dspark-{kind}": run_deepspec(kind, *given) for kind in ("vanilla", "gated", "rnn")}
    logits["dflash2-z-lab"] = run_z_lab(*given)
    logits |= {name: run_speculators(name, *given) for name in ("dspark-speculators", "dflash2-speculators")}
    plain = LlamaConfig(**LAYERS | {"num_hidden_layers": 4}, attn_implementation="eager")
    logits["peagle"] = run_peagle("peagle", {"transformer_layer_config": plain, "draft_vocab_size": 20}, *given)
    sliding = Qwen3Config(**LAYERS | SLIDING, attn_implementation="eager")
    options = {"transformer_layer_config": sliding, "draft_vocab_size": VOCABULARY}
    options |= dict.fromkeys(("norm_before_residual", "fc_norm", "norm_output"), True)
    logits["peagle-variants"] = run_peagle("peagle-variants", options, *given)
    np.savez(GOLDEN / "expected.npz", tokens=tokens[0], anchors=ANCHORS, **logits)


if __name__ == "__main__":
    main()
