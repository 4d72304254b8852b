"""DFlash, DSpark and DFlash2 checkpoints, in the layouts of z-lab, of DeepSpec and of the speculators library."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.folder import Checkpoint, chosen_dtype
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.model.draft.convolution import ConvolutionConfig
from specjax.model.draft.dflash import DFlashConfig, DFlashNetwork, Sight, default_layer_ids
from specjax.model.draft.layers_config import layers_from_json
from specjax.model.draft.successors import SuccessorConfig
from specjax.model.draft.unsupported import refuse_later_drafters
from specjax.model.draft.vocabulary import check_token_ids
from specjax.model.families.llama import LlamaConfig
from specjax.model.loading.auto_config import with_defaults
from specjax.model.loading.layout import Layout
from specjax.model.target import FINAL_STATE
from specjax.model.weight_map import STANDARD_WEIGHTS, Names

_LARGEST_BLOCK = 256
_MOST_LAYERS = 1000  # so that an absurd count is refused before anything is built for each layer
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_Z_LAB_OPTIONS = {
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "input_embedding_scale",
    "output_multiplier",
    "final_logit_softcapping",
    "causal",
    "use_swa",
    "swa_window_size",
    "sample_from_anchor",
    "projector_type",
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_with_markov",
    "confidence_head_alpha",  # a weight in the loss
    *_DFLASH2_KEYS,
}
# What speculators assumes of each kind, where config.json is silent.
_SPECULATORS_DEFAULTS: dict[str, Json] = {
    "dflash": {},
    "dspark": {"sample_from_anchor": True, "markov_rank": 256, "enable_confidence_head": True},
    "dflash2": {
        "sliding_window_non_causal": True,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
}
_LARGEST_RANK = 2**16
_FROZEN_BY_DEEPSPEC = ("embed_tokens.", "lm_head.")  # copies of the target's
# speculators replaces these with the target's when it loads, or uses them only in training.
_UNUSED_BY_SPECULATORS = ("embed_tokens.", "lm_head.", "verifier_lm_head.", "verifier_norm.", "t2d", "d2t")


def is_dflash(checkpoint: Checkpoint) -> bool:
    """True also of its successors, which `dflash_layout` loads or refuses by name."""
    raw = checkpoint.config
    return "dflash_config" in raw or any(word in _marker(raw) for word in ("dflash", "dspark"))


def read_dflash_config(checkpoint: Checkpoint) -> DFlashConfig:
    refuse_later_drafters(checkpoint)
    raw = checkpoint.config
    most_layers = _MOST_LAYERS if checkpoint.on_hub else len(checkpoint.tensors)
    with checkpoint.named_in_errors():
        return (_speculators_config if "speculators_model_type" in raw else _z_lab_config)(raw, most_layers)


def dflash_layout(checkpoint: Checkpoint, dtype: DTypeLike | None = None) -> Layout[DFlashNetwork]:
    config = read_dflash_config(checkpoint)
    chosen = chosen_dtype(checkpoint, dtype)
    abstract = nnx.eval_shape(lambda: DFlashNetwork(config, dtype=chosen, rngs=nnx.Rngs(0)))
    layout = Layout(checkpoint, abstract, dflash_names(config, checkpoint.tensors), _unused(checkpoint.config))
    if config.draft_vocab_size:
        layout.check()
        ids = checkpoint.tensors["d2t"].read() + np.arange(config.draft_vocab_size)
        check_token_ids(ids, config.layers.vocab_size, f"d2t in {checkpoint.name}")
    return layout


def dflash_names(config: DFlashConfig, stored: Collection[str] = ()) -> Names:
    """Where a tensor has two spellings, the one that is `stored`."""
    layers = range(config.layers.num_layers)
    names: dict[str, tuple[str, ...]] = {
        "fc.weight": ("fc.weight",),
        "context_norm.weight": ("hidden_norm.weight",),
        "norm.weight": ("norm.weight",),
        "head.weight": ("lm_head.weight",),
        "id_offsets": ("d2t",),
        "successors.projection.weight": ("candidate_selector.hidden_projection.weight",),
    }
    for leaf in ("weight", "bias"):
        names[f"context_kv.{leaf}"] = tuple(f"layers.{i}.self_attn.{part}_proj.{leaf}" for i in layers for part in "kv")
        names[f"successors.gate.{leaf}"] = (f"markov_head.gate_proj.{leaf}",)
        names[f"successors.cell.{leaf}"] = (f"markov_head.joint_proj.{leaf}",)
    for index in layers:
        names |= STANDARD_WEIGHTS.block_names(f"layers.{index}.", f"layers.{index}.")
        for conv in (f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv"):
            names[f"{conv}.base"] = (f"{conv}.base_kernel",)
            names[f"{conv}.projection.weight"] = (f"{conv}.kernel_projection.weight",)
    for book, markov in (("predecessor_codebook", "markov_w1"), ("successor_codebook", "markov_w2")):
        name = f"candidate_selector.{book}" if config.name == "DFlash2" else f"markov_head.{markov}.weight"
        names[f"successors.{book}.weight"] = (f"{name}.weight" if f"{name}.weight" in stored else name,)
    return names


def _marker(raw: Json) -> str:
    return f"{raw.get('speculators_model_type')} {raw.get('architectures')}".lower()


def _is_deepspec(raw: Json) -> bool:
    """SpecForge's DSpark follows DeepSpec's."""
    return "dspark" in _marker(raw) or _with_options(raw).get("projector_type") == "dspark"


def _with_options(raw: Json) -> Json:
    return {**raw, **setting(raw, "dflash_config", dict, {})}


def _unused(raw: Json) -> tuple[str, ...]:
    """DSpark's confidence head only says where to cut a chain short, and has no part in any logit."""
    if "speculators_model_type" in raw:
        copies: tuple[str, ...] = _UNUSED_BY_SPECULATORS
        options: Json = {**_SPECULATORS_DEFAULTS[raw["speculators_model_type"]], **raw}
    else:
        copies = _FROZEN_BY_DEEPSPEC if _is_deepspec(raw) else ()
        options = _with_options(raw)
    return (*copies, "t2d", "confidence_head.") if options.get("enable_confidence_head") else (*copies, "t2d")


def _z_lab_config(raw: Json, most_layers: int) -> DFlashConfig:
    """Model Optimizer, NeMo Automodel and DeepSpec write this too, each with a few keys of its own."""
    options = setting(raw, "dflash_config", dict, {})
    if unknown := sorted(options.keys() - _Z_LAB_OPTIONS):
        raise CheckpointError(f"the setting {unknown[0]!r} in dflash_config is not supported")
    layers, sliding, window = _layers(raw, most_layers)
    raw = _with_options(raw)
    if raw.get("projector_type") not in (None, "dspark"):
        raise CheckpointError(f"projector_type {raw['projector_type']!r:.40} is not supported, only 'dspark'")
    first_slot_drafts = setting(raw, "sample_from_anchor", bool, _is_deepspec(raw))
    target_layers = setting(raw, "num_target_layers", int)
    cap = raw.get("final_logit_softcapping")
    config = DFlashConfig(
        layers=layers,
        sights=_z_lab_sights(raw, sliding, window),
        taps=_z_lab_taps(raw, target_layers, layers.num_layers),
        target_layers=target_layers,
        block_size=_integer(raw, "block_size", 1 if first_slot_drafts else 2, _LARGEST_BLOCK, 16),
        mask_token_id=_integer(raw, "mask_token_id", 0, layers.vocab_size - 1),
        first_slot_drafts=first_slot_drafts,
        draft_vocab_size=_reduced_vocabulary(raw, layers, layers.vocab_size),
        embedding_scale=setting(raw, "input_embedding_scale", float, 1.0),
        logit_scale=setting(raw, "output_multiplier", float, 1.0),
        logit_cap=setting(raw, "final_logit_softcapping", float) if cap else None,
    )
    return _with_later_parts(config, raw)


def _z_lab_sights(raw: Json, sliding: list[bool], window: int | None) -> tuple[Sight, ...]:
    """As vLLM reads them. `use_swa` gives every layer the window, without making it causal."""
    everywhere = setting(raw, "use_swa", bool, False) and not any(sliding)
    if everywhere or raw.get("swa_window_size") is not None:
        window = setting(raw, "sliding_window" if raw.get("swa_window_size") is None else "swa_window_size", int)
    key = "causal" if raw.get("is_causal") is None else "is_causal"
    return tuple(Sight(setting(raw, key, bool, slides), window if slides or everywhere else None) for slides in sliding)


def _z_lab_taps(raw: Json, target_layers: int, num_layers: int) -> tuple[int, ...]:
    """The ids name layers' outputs.

    z-lab has them from transformers, which reports the last layer's after the final norm. DeepSpec trains on it as it
    is, and calls the embedding layer -1.
    """
    deepspec = _is_deepspec(raw)
    ids = _layer_ids(raw, "target_layer_ids", default_layer_ids(target_layers, num_layers), low=-1 if deepspec else 0)
    if max(ids) >= target_layers:
        raise CheckpointError(f"target_layer_ids {ids} do not all lie within num_target_layers ({target_layers})")
    return tuple(FINAL_STATE if layer + 1 == target_layers and not deepspec else layer + 1 for layer in ids)


def _speculators_config(raw: Json, most_layers: int) -> DFlashConfig:
    kind = raw["speculators_model_type"]
    if type(kind) is not str or kind not in _SPECULATORS_DEFAULTS:
        raise CheckpointError(f"speculators_model_type {kind!r} is not DFlash, DSpark or DFlash2")
    raw = {**_SPECULATORS_DEFAULTS[kind], **raw}
    layers, sliding, window = _layers(setting(raw, "transformer_layer_config", dict), most_layers)
    if (width := setting(raw, "target_hidden_size", int, layers.hidden_size)) != layers.hidden_size:
        raise CheckpointError(
            f"a target_hidden_size ({width}) other than its own ({layers.hidden_size}) is not supported"
        )
    causal = not setting(raw, "sliding_window_non_causal", bool, False)
    config = DFlashConfig(
        layers=layers,
        sights=tuple(Sight(causal, window, anchored=True) if slides and window else Sight() for slides in sliding),
        taps=tuple(_layer_ids(raw, "aux_hidden_state_layer_ids")),
        target_layers=None,
        block_size=_integer(raw, "block_size", 2, _LARGEST_BLOCK, 8),
        mask_token_id=_integer(raw, "mask_token_id", 0, layers.vocab_size - 1),
        first_slot_drafts=setting(raw, "sample_from_anchor", bool, False),
        draft_vocab_size=_reduced_vocabulary(raw, layers, 32_000),
    )
    return _with_later_parts(config, raw)


def _reduced_vocabulary(raw: Json, layers: LlamaConfig, default: int) -> int | None:
    size = setting(raw, "draft_vocab_size", int, default)
    return None if size == layers.vocab_size else size


def _with_later_parts(config: DFlashConfig, raw: Json) -> DFlashConfig:
    """Those of DSpark or DFlash2. DeepSpec saves plain DFlash as DSpark with a rank of 0."""
    markov_rank = _integer(raw, "markov_rank", 0, _LARGEST_RANK, 0)
    if "dflash2" in _marker(raw) or any(raw.get(key) for key in _DFLASH2_KEYS):
        if markov_rank:
            raise CheckpointError("a Markov head (markov_rank) beside DFlash2's selector is not supported")
        return _as_dflash2(config, raw)
    if not markov_rank:
        return config
    kind = raw.get("markov_head_type", "vanilla")
    if kind not in ("vanilla", "gated", "rnn"):
        raise CheckpointError(f"markov_head_type must be 'vanilla', 'gated' or 'rnn', not {kind!r:.40}")
    return dataclasses.replace(config, successors=SuccessorConfig(kind, markov_rank))


def _as_dflash2(config: DFlashConfig, raw: Json) -> DFlashConfig:
    width = config.layers.hidden_size
    if config.draft_vocab_size:
        raise CheckpointError(f"DFlash2 needs the whole vocabulary, and draft_vocab_size is {config.draft_vocab_size}")
    taps = _integer(raw, "conv_kernel_size", 1, config.block_size)
    group_size = _integer(raw, "conv_group_size", 1, width)
    if width % group_size:
        raise CheckpointError(f"conv_group_size ({group_size}) must divide hidden_size ({width})")
    rank = _integer(raw, "selector_rank", 1, _LARGEST_RANK)
    top_k = _integer(raw, "selector_top_k", 1, config.layers.vocab_size)
    selector = SuccessorConfig("selector", rank, top_k)
    return dataclasses.replace(config, successors=selector, convolution=ConvolutionConfig(taps, group_size))


def _layers(raw: Json, most_layers: int) -> tuple[LlamaConfig, list[bool], int | None]:
    """The layers' shape, which of them slide, and over how much. They are Qwen3's, even where the keys are Llama's."""
    if (family := raw.get("model_type", "qwen3")) not in ("qwen3", "llama"):
        raise CheckpointError(f"model_type {family!r} in config.json is not supported, only 'qwen3' and 'llama'")
    raw = with_defaults({**raw, "model_type": family, "layer_types": None}) | {"layer_types": raw.get("layer_types")}
    if family == "qwen3":
        raw["mlp_bias"] = False
    shape = layers_from_json({**raw, **dict.fromkeys(("model_type", "sliding_window", "layer_types", "eos_token_id"))})
    if (count := shape.num_layers) > most_layers:  # before tracing what might be millions of layers
        raise CheckpointError(f"there are too few tensors for the {count} layers in config.json")

    window = (
        (setting(raw, "sliding_window", int, 0) or None) if setting(raw, "use_sliding_window", bool, True) else None
    )
    if (kinds := raw.get("layer_types")) is None:
        first = _integer(raw, "max_window_layers", 0, 2**31, count) if window else count
        sliding = [index >= first for index in range(count)]
    elif (
        type(kinds) is list and kinds.count("full_attention") + kinds.count("sliding_attention") == len(kinds) == count
    ):
        sliding = [kind == "sliding_attention" for kind in kinds]
    else:
        raise CheckpointError(f"layer_types must be {count} of full_attention and sliding_attention, not {kinds!r}")
    return dataclasses.replace(shape, qk_norm=True), sliding, window


def _layer_ids(raw: Json, key: str, default: list[int] | None = None, low: int = 0) -> list[int]:
    ids = default if raw.get(key) is None else raw[key]
    if type(ids) is not list or not ids or not all(type(layer) is int and layer >= low for layer in ids):
        raise CheckpointError(f"{key} in config.json must be a list of layer numbers, not {ids!r}")
    return ids


def _integer(raw: Json, key: str, low: int, high: int, default: int | None = None) -> int:
    value: Any = default if raw.get(key) is None else raw[key]
    if type(value) is not int or not low <= value <= high:
        raise CheckpointError(f"{key} in config.json must be an integer from {low} to {high}, not {value!r}")
    return value
