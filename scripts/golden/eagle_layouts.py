"""Write tiny random EAGLE heads with the libraries that train them, and their logits, into tests/golden/eagle.

Needs torch, transformers 5, eagle-llm 1.2.1, specforge 0.2.0, speculators 0.9.0, nvidia-modelopt 0.49.0,
nemo-automodel 0.7.0 and DeepSpec (commit afdfa7c). The tests need only what this writes.
"""

import copy
import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import modelopt.torch.opt as modelopt
import modelopt.torch.speculative as modelopt_speculative
import numpy as np
import torch
from common import GOLDEN_ROOT, LLAMA3_ROPE, randomised
from deepspec.modeling.eagle3.common import extract_eagle3_context_feature
from deepspec.modeling.eagle3.qwen3.config import build_draft_config
from deepspec.modeling.eagle3.qwen3.modeling import Qwen3Eagle3Model
from eagle.model.cnets import Model as Eagle1
from eagle.model.configs import EConfig
from nemo_automodel.components.speculative.eagle.draft_llama import LlamaEagle3DraftModel
from nemo_automodel.components.speculative.eagle.target import default_eagle3_aux_layer_ids
from omegaconf import OmegaConf
from safetensors.torch import save_file
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel, Qwen3Config

GOLDEN = GOLDEN_ROOT / "eagle"
VOCAB, DRAFT_VOCAB, WIDTH, TARGET_LAYERS = 48, 20, 16, 8
LAYER: dict[str, Any] = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
}
PROMPT_LENGTHS = (23, 9)
STEPS = 3

# (the prompt, the drafts so far) -> the logits of the next draft, under the target's ids
Oracle = Callable[[Tensor, list[int]], Tensor]
# (a state for each slot, the token after each) -> (the states for the next step, logits)
Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def layer_settings(**changes: Any) -> dict[str, Any]:
    return LAYER | changes


def choose_vocabulary(head: Any) -> Tensor:
    """Give `head` a random draft vocabulary, and return its ids."""
    ids = torch.randperm(VOCAB)[: len(head.d2t)].sort().values
    head.d2t.copy_(ids - torch.arange(len(ids)))
    if hasattr(head, "t2d"):
        head.t2d.copy_(torch.isin(torch.arange(VOCAB), ids))
    return ids


def widened(logits: Tensor, ids: Tensor) -> Tensor:
    return torch.full((VOCAB,), -torch.inf).index_put((ids,), logits)


def tapped(target: Any, prompt: Tensor, layers: list[int]) -> Tensor:
    """transformers lists the state that enters each layer, and then the one after the final norm."""
    states = target(prompt[:, :-1], output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in layers], dim=-1)


def unrolled(first_states: Callable[[Tensor], Tensor], step: Step, ids: Tensor | None = None) -> Oracle:
    def oracle(prompt: Tensor, drafts: list[int]) -> Tensor:
        states, tokens = first_states(prompt), prompt[:, 1:]
        for draft in drafts:
            states = torch.cat([states, step(states, tokens)[0][:, -1:]], dim=1)
            tokens = torch.cat([tokens, torch.tensor([[draft]])], dim=1)
        return widened(step(states, tokens)[1][0, -1], torch.arange(VOCAB) if ids is None else ids)

    return oracle


def save_as_eagle_does(head: Any, folder: Path, settings: dict[str, Any], leave_out: tuple[str, ...]) -> None:
    folder.mkdir()
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"} | settings
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    state = {name: tensor for name, tensor in head.state_dict().items() if name not in leave_out}
    torch.save(state, folder / "pytorch_model.bin")


def eagle1(target: Any, folder: Path, *, own_embedding: bool, **settings: Any) -> Oracle:
    config = EConfig(**LAYER | settings)
    config.rope_scaling = None
    head = randomised(Eagle1(config, bias=settings.get("bias", True)))
    head.fc.weight.mul_(0.25)  # no norm bounds its states, which would otherwise grow at each step, rounding and all
    if not own_embedding:
        head.embed_tokens = target.model.embed_tokens
    save_as_eagle_does(head, folder, LAYER | settings, () if own_embedding else ("embed_tokens.weight",))

    def step(states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        states = head(states, tokens)
        return states, target.lm_head(states)

    return unrolled(lambda prompt: tapped(target, prompt, [-1]), step)


def specforge_oracle(head: Any, first_states: Callable[[Tensor], Tensor], ids: Tensor) -> Oracle:
    """Its layer, and then `norm_output` as vLLM, SGLang and NeMo read it. Release 0.2.0 misreads that key."""

    def step(states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        states = head.backbone(head.embed_input_ids(tokens), states, None, None, torch.arange(tokens.shape[1])[None])
        normed = head.norm(states)
        return normed if getattr(head.config, "norm_output", False) else states, head.lm_head(normed)

    return unrolled(first_states, step, ids)


def original(target: Any, folder: Path) -> Oracle:
    settings = layer_settings(draft_vocab_size=DRAFT_VOCAB)
    head = randomised(LlamaForCausalLMEagle3(LlamaConfig(**settings)))
    head.embed_tokens, ids = target.model.embed_tokens, choose_vocabulary(head)
    save_as_eagle_does(head, folder, settings, ("embed_tokens.weight",))
    layers = [2, TARGET_LAYERS // 2, TARGET_LAYERS - 3]
    return specforge_oracle(head, lambda prompt: head.project_hidden_states(tapped(target, prompt, layers)), ids)


def specforge(target: Any, folder: Path) -> Oracle:
    settings = {
        "hidden_size": 24,
        "target_hidden_size": WIDTH,
        "head_dim": 16,
        "rope_parameters": LLAMA3_ROPE,
        "draft_vocab_size": DRAFT_VOCAB,
        "fc_norm": True,
        "norm_output": True,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6], "use_aux_hidden_state": True},
    }
    head = randomised(LlamaForCausalLMEagle3(LlamaConfig(**layer_settings(**settings))))
    ids = choose_vocabulary(head)
    head.save_pretrained(folder)
    return specforge_oracle(head, lambda prompt: head.project_hidden_states(tapped(target, prompt, [1, 3, 7])), ids)


def specforge_bare(target: Any, folder: Path) -> Oracle:
    """SpecForge always builds `fc`. Without taps it is left out here, and the final state goes straight in."""
    settings = {"draft_vocab_size": VOCAB, "norm_output": False, "eagle_config": {"use_aux_hidden_state": False}}
    head = randomised(LlamaForCausalLMEagle3(LlamaConfig(**layer_settings(**settings))))
    del head.fc
    head.save_pretrained(folder)
    return specforge_oracle(head, lambda prompt: tapped(target, prompt, [-1]), torch.arange(VOCAB))


def speculators(target: Any, folder: Path, *, layer: Any, taps: list[int], **settings: Any) -> Oracle:
    layer._attn_implementation = "eager"
    description = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path="example/target", architectures=["LlamaForCausalLM"]),
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        speculators_config=description,
        draft_vocab_size=DRAFT_VOCAB,
        eagle_aux_hidden_state_layer_ids=taps,
        **settings,
    )
    head = randomised(Eagle3DraftModel(config))
    ids = choose_vocabulary(head)
    head.save_pretrained(folder)
    (folder / "config.py").unlink(missing_ok=True)
    logits: list[Tensor] = []
    head.lm_head.register_forward_hook(lambda _module, _inputs, output: logits.append(output))

    def oracle(prompt: Tensor, drafts: list[int]) -> Tensor:
        """Its own training pass, which at step j gives slot t the token of slot t + j."""
        tokens = torch.cat([prompt[:, 1:], torch.tensor([drafts], dtype=torch.long)], dim=1)
        states = torch.nn.functional.pad(tapped(target, prompt, taps), (0, 0, 0, len(drafts)))
        head(states, tokens, torch.zeros_like(tokens), ttt_steps=len(drafts) + 1)
        return widened(logits[-1][0, prompt.shape[1] - 2], ids)

    return oracle


def model_optimizer(target: Any, folder: Path, *, exported: bool) -> Oracle:
    architecture = LAYER | {
        "head_dim": 8,
        "rope_scaling": {"rope_type": "default", "rope_theta": 300.0},
        "rope_theta": 300.0,
        "draft_vocab_size": DRAFT_VOCAB,
        "use_aux_hidden_state": True,
        "use_last_layernorm": True,
    }
    settings = {
        "eagle_architecture_config": architecture,
        "eagle_use_torch_compile": False,
        "eagle_export_rope_scaling": {},
    }
    model = modelopt_speculative.convert(copy.deepcopy(target), [("eagle", settings)])
    ids = choose_vocabulary(randomised(model.eagle_module))
    if exported:
        folder.mkdir()
        model.get_exporter().export(folder)
    else:
        model.save_pretrained(folder)

    def first_states(prompt: Tensor) -> Tensor:
        model.model(prompt[:, :-1])
        return model.eagle_module.fc(model.pop_and_gather_aux_hiddens())

    def step(states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        model.eagle_module._maybe_init_rope()
        normed, states, _ = model.eagle_module(states, model.model.embed_tokens(tokens), None)
        return states, model.eagle_module.lm_head(normed)

    return unrolled(first_states, step, ids)


def early_model_optimizer(target: Any, folder: Path) -> Oracle:
    """Release 0.29 was made for transformers 4, so its head is rebuilt: `fc`, then a one-layer copy of the target."""
    config = copy.deepcopy(target.config)
    config.num_hidden_layers = 1
    head = randomised(LlamaModel(config))
    head.fc = randomised(torch.nn.Linear(2 * WIDTH, WIDTH))
    del head.embed_tokens
    described = copy.deepcopy(target.config)
    described.eagle = {"num_hidden_layers": 1, "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}
    described.save_pretrained(folder)
    save_file(target.state_dict() | head.state_dict(prefix="eagle_module."), folder / "model.safetensors")

    def step(states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        mixed = head.fc(torch.cat([target.model.embed_tokens(tokens), states], dim=-1))
        states = head(inputs_embeds=mixed).last_hidden_state
        return states, target.lm_head(states)

    return unrolled(lambda prompt: tapped(target, prompt, [-1]), step)


def deepspec(target: Any, folder: Path) -> Oracle:
    """Five taps, and Qwen3's layer. Its settings start as a copy of the target's."""
    described = Qwen3Config(**layer_settings(num_hidden_layers=TARGET_LAYERS), head_dim=8)
    settings = {"target_layer_ids": [0, 2, 3, 5, 6], "ttt_length": 7, "step_loss_decay": 0.8}
    settings |= {"draft_num_hidden_layers": 1, "target_model_name_or_path": "example/target"}
    config = build_draft_config(target_config=described, model_args=OmegaConf.create(settings))
    config._attn_implementation = "sdpa"
    head = randomised(Qwen3Eagle3Model(config))
    head.save_pretrained(folder)

    def first_states(prompt: Tensor) -> Tensor:
        states = target(prompt[:, :-1], output_hidden_states=True).hidden_states
        return head.project_hidden_states(extract_eagle3_context_feature(states, head.target_layer_ids))

    def step(states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        states = head(hidden_states=states, input_ids=tokens)
        return states, head.compute_logits(states)

    return unrolled(first_states, step)


def nemo(target: Any, folder: Path) -> Oracle:
    """As its recipe does, this adds to the target's settings, and leaves their count of layers in them."""
    settings = {"draft_vocab_size": DRAFT_VOCAB, "target_hidden_size": WIDTH, "attn_implementation": "eager"}
    settings |= {"fc_norm": True, "norm_output": True, "parallel_drafting": False}
    head = randomised(LlamaEagle3DraftModel(LlamaConfig.from_dict(target.config.to_dict() | settings)).float())
    ids = choose_vocabulary(head)
    head.save_pretrained(folder)
    layers = [layer + 1 for layer in default_eagle3_aux_layer_ids(TARGET_LAYERS)]

    def step(states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        states = head(tokens, states, torch.ones_like(tokens))
        return states, head.compute_logits(states)

    return unrolled(lambda prompt: head.project_hidden_states(tapped(target, prompt, layers)), step, ids)


CASES: dict[str, Callable[[Any, Path], Oracle]] = {
    "eagle1": functools.partial(eagle1, own_embedding=True),
    "eagle1-two-layers": functools.partial(eagle1, own_embedding=False, bias=False, num_hidden_layers=2),
    "original": original,
    "specforge": specforge,
    "specforge-bare": specforge_bare,
    "speculators": functools.partial(
        speculators,
        layer=LlamaConfig(**layer_settings(sliding_window=6, layer_types=["sliding_attention"])),
        taps=[2, 4, 5],
        norm_before_residual=True,
        norm_before_fc=True,
        norm_output=True,
    ),
    "speculators-qwen3": functools.partial(
        speculators,
        layer=Qwen3Config(
            **layer_settings(num_hidden_layers=2),
            head_dim=8,
            use_sliding_window=True,
            sliding_window=5,
            layer_types=["full_attention", "sliding_attention"],
        ),
        taps=[0, 3, 4, 7],
        fc_norm=True,
    ),
    "modelopt": functools.partial(model_optimizer, exported=False),
    "modelopt-exported": functools.partial(model_optimizer, exported=True),
    "modelopt-early": early_model_optimizer,
    "deepspec": deepspec,
    "nemo": nemo,
}


def greedy_logits(oracle: Oracle, prompt: Tensor) -> np.ndarray:
    logits: list[Tensor] = []
    for _ in range(STEPS):
        logits.append(oracle(prompt, [int(step.argmax()) for step in logits]))
    return torch.stack(logits).numpy()


@torch.no_grad()
def main() -> None:
    torch.compiler.set_stance("force_eager")
    modelopt.enable_huggingface_checkpointing()
    torch.manual_seed(0)
    shutil.rmtree(GOLDEN, ignore_errors=True)
    config = LlamaConfig(**layer_settings(num_hidden_layers=TARGET_LAYERS), rope_parameters=LLAMA3_ROPE)
    target = randomised(LlamaForCausalLM(config))
    target.save_pretrained(GOLDEN / "target")
    tokens = torch.randint(VOCAB, (len(PROMPT_LENGTHS), max(PROMPT_LENGTHS)))
    expected: dict[str, Any] = {"tokens": tokens.numpy(), "lengths": np.array(PROMPT_LENGTHS)}
    for name, build in CASES.items():
        oracle = build(target, GOLDEN / name)
        prompts = (row[None, :length] for row, length in zip(tokens, PROMPT_LENGTHS, strict=True))
        expected[name] = np.stack([greedy_logits(oracle, prompt) for prompt in prompts])
    np.savez(GOLDEN / "expected.npz", **expected)


if __name__ == "__main__":
    main()
