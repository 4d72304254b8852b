"""From the settings of an EAGLE head, as each library spells them, to an `EagleConfig`."""

import dataclasses
import io
import zipfile
from collections.abc import Collection

from specjax.checkpoint import files
from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.formats.unpickle import next_pickle
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.model.draft.eagle import EagleConfig, standard_taps
from specjax.model.draft.layers_config import layers_from_json
from specjax.model.draft.unsupported import refuse_later_drafters
from specjax.model.families.llama import LlamaConfig
from specjax.model.target import FINAL_STATE

# NVIDIA Model Optimizer can save the head inside its target's checkpoint, under this prefix.
BUNDLED = "eagle_module."
# Settings with more layers than this are a language model's, or a copy of them.
MOST_LAYERS = 4
MASK_STATES = "mask_hidden"

_WRAPPER = "model."
_TAP_IDS = "eagle_aux_hidden_state_layer_ids"
_OUTPUT_IDS = "target_layer_ids"  # DeepSpec's
_MOST_TAPS = 1000  # more than any target has layers
_WINDOW_KEYS = ("sliding_window", "layer_types")
# Options that change what a head computes, each with the one value that is implemented.
_FIXED = {
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "logit_scale": 1,
}
_NESTED_OPTIONS = {
    *_FIXED,
    "parallel_drafting",
    _TAP_IDS,
    "use_aux_hidden_state",
    "use_input_layernorm_in_first_layer",
    "use_last_layernorm",
    "norm_before_fc",
    "parallel_draft_heads_num_layers",  # of heads that one parallel step does not have
}


def head_prefix(checkpoint: Checkpoint) -> str:
    return BUNDLED if any(name.startswith(BUNDLED) for name in checkpoint.tensors) else ""


def is_wrapped(checkpoint: Checkpoint) -> bool:
    """NeMo Automodel saves EAGLE-3 under the names of a whole model."""
    return any(f"{_WRAPPER}{first}.hidden_norm.weight" in checkpoint.tensors for first in ("layers.0", "midlayer"))


def unwrapped(checkpoint: Checkpoint) -> Checkpoint:
    if not is_wrapped(checkpoint):
        return checkpoint
    tensors = {name.removeprefix(_WRAPPER): tensor for name, tensor in checkpoint.tensors.items()}
    if len(tensors) < len(checkpoint.tensors):
        raise CheckpointError(f"{checkpoint.name} holds a tensor both with the prefix {_WRAPPER!r} and without it")
    return dataclasses.replace(checkpoint, tensors=tensors)


def check_eagle_settings(checkpoint: Checkpoint) -> None:
    """Those refusals of `read_eagle_config` that need no tensors."""
    refuse_later_drafters(checkpoint)
    raw = checkpoint.config
    with checkpoint.named_in_errors():
        nested = _nested_options(raw)
        _taps(raw, nested)
        _mask_token({**nested, **raw}, (), _layers(raw, ()))


def read_eagle_config(checkpoint: Checkpoint) -> EagleConfig:
    """What the settings leave unsaid is read off the tensors."""
    checkpoint = unwrapped(checkpoint)
    refuse_later_drafters(checkpoint)
    with checkpoint.named_in_errors():
        if head_prefix(checkpoint):
            return _bundled(checkpoint)
        return _config(checkpoint, checkpoint.config)


def _nested_options(raw: Json) -> Json:
    nested = setting(raw, "eagle_config", dict, {})
    if unknown := sorted(nested.keys() - _NESTED_OPTIONS):
        raise CheckpointError(f"{unknown[0]} in eagle_config is not supported")
    options = {**nested, **raw}
    if (kind := options.get("speculators_model_type")) not in (None, "eagle3", "peagle"):
        raise CheckpointError(f"speculators_model_type {kind!r} is not supported, only 'eagle3' and 'peagle'")
    for key, supported in _FIXED.items():
        if options.get(key) not in (None, supported):
            raise CheckpointError(f"{key} {options[key]!r} is not supported, only {supported!r}")
    return nested


def _config(checkpoint: Checkpoint, raw: Json) -> EagleConfig:
    nested = _nested_options(raw)
    options = {**nested, **raw}
    prefix = head_prefix(checkpoint)
    tensors = {name.removeprefix(prefix): t for name, t in checkpoint.tensors.items() if name.startswith(prefix)}
    is_eagle3 = any(name.endswith(".hidden_norm.weight") for name in tensors)
    layers = _layers(raw, tensors)
    if is_eagle3 and layers.num_layers > MOST_LAYERS and not any(name.startswith("layers.1.") for name in tensors):
        # NeMo Automodel copies the target's settings, and builds one layer with no window whatever they say.
        layers = dataclasses.replace(layers, num_layers=1, windows=())
    if layers.num_layers > len(tensors):  # before tracing what might be millions of layers
        raise CheckpointError(f"there are too few tensors for {layers.num_layers} layers")
    head = tensors.get("lm_head.weight")
    drafted = setting(raw, "draft_vocab_size", int, head.shape[0] if head and head.shape else layers.vocab_size)
    if drafted > layers.vocab_size:
        raise CheckpointError(f"draft_vocab_size ({drafted}) exceeds vocab_size ({layers.vocab_size})")
    config = EagleConfig(
        version=1,
        layers=dataclasses.replace(layers, windows=()),
        target_hidden_size=layers.hidden_size,
        own_embedding="embed_tokens.weight" in tensors,
        draft_vocab_size=drafted if head or drafted < layers.vocab_size else None,
        windows=layers.windows,
        fc_bias="fc.bias" in tensors,
    )
    mask_token_id = _mask_token(options, tensors, layers)
    if not is_eagle3:
        if mask_token_id is not None:
            raise CheckpointError("parallel drafting is supported for EAGLE-3's layers, and not for EAGLE-1's")
        return dataclasses.replace(
            config,
            layers=dataclasses.replace(config.layers, qkv_bias=setting(raw, "qkv_bias", bool, layers.qkv_bias)),
            fc_bias=setting(raw, "bias", bool, config.fc_bias),
            first_norm="use_input_layernorm_in_first_layer" in options and "layers.0.input_layernorm.weight" in tensors,
            final_norm=setting(options, "use_last_layernorm", bool, False),
        )

    if "layers.1.hidden_norm.weight" in tensors:
        raise CheckpointError("an EAGLE-3 head in which several layers read the embedding is not supported")
    if not setting(options, "use_input_layernorm_in_first_layer", bool, True):
        raise CheckpointError("use_input_layernorm_in_first_layer false is not supported for EAGLE-3")
    taps, target_width = _taps(raw, nested), setting(raw, "target_hidden_size", int, layers.hidden_size)
    if target_width != layers.hidden_size and (
        not config.own_embedding or config.draft_vocab_size is None or taps == (FINAL_STATE,)
    ):
        raise CheckpointError(
            f"a head of width {layers.hidden_size} for a target of width {target_width} "
            "needs embed_tokens, lm_head and fc of its own"
        )
    standard_for = taps[-1] + 3 if taps and taps == standard_taps(taps[-1] + 3) else None
    return dataclasses.replace(
        config,
        version=3,
        target_hidden_size=target_width,
        target_layers=setting(raw, "num_target_layers", int, 0) or standard_for,
        taps=taps,
        open_taps=_tap_count(raw, taps),
        final_norm=setting(options, "use_last_layernorm", bool, True),
        norm_output=setting(raw, "norm_output", bool, False),
        norm_before_fc=setting(options, "norm_before_fc", bool, False),
        fc_norm=setting(raw, "fc_norm", bool, False),
        norm_before_residual=setting(raw, "norm_before_residual", bool, False),
        mask_token_id=mask_token_id,
    )


def _mask_token(options: Json, tensors: Collection[str], layers: LlamaConfig) -> int | None:
    """None unless the head is P-EAGLE's. Some show that only by their tensors."""
    is_declared = options.get("speculators_model_type") == "peagle" or options.get("parallel_drafting")
    if not is_declared and MASK_STATES not in tensors:
        return None
    token = options.get("ptd_token_id") if options.get("mask_token_id") is None else options["mask_token_id"]
    if type(token) is not int or not 0 <= token < layers.vocab_size:
        raise CheckpointError(
            f"a P-EAGLE head needs a mask_token_id or ptd_token_id from 0 to {layers.vocab_size - 1}, not {token!r:.40}"
        )
    return token


def _taps(raw: Json, nested: Json) -> tuple[int, ...] | None:
    if not setting({**nested, **raw}, "use_aux_hidden_state", bool, True):
        return (FINAL_STATE,)
    if raw.get(_TAP_IDS):
        return _layer_ids(raw, _TAP_IDS)
    if raw.get(_OUTPUT_IDS):
        return tuple(layer + 1 for layer in _layer_ids(raw, _OUTPUT_IDS))
    if not nested.get(_TAP_IDS):
        return None
    # In `eagle_config` the ids name layers' outputs. Some heads mean inputs there too, and start with the standard 2.
    ids = _layer_ids(nested, _TAP_IDS)
    return ids if ids[0] == 2 else tuple(layer + 1 for layer in ids)


def _layer_ids(raw: Json, key: str) -> tuple[int, ...]:
    ids = raw[key]
    if not isinstance(ids, list) or not all(type(n) is int and n >= 0 for n in ids) or ids != sorted(set(ids)):
        raise CheckpointError(f"{key} must be a rising list of layers, not {ids!r}")
    return tuple(ids)


def _tap_count(raw: Json, taps: tuple[int, ...] | None) -> int:
    """The count of a head that does not list its taps. It keeps the default in one that does."""
    count = 3 if taps else setting(raw, "num_aux_hidden_states", int, 3)
    if count > _MOST_TAPS:
        raise CheckpointError(f"num_aux_hidden_states must be at most {_MOST_TAPS}, not {count}")
    return count


def _layers(raw: Json, tensors: Collection[str]) -> LlamaConfig:
    """A head may bear its target's `model_type` and have Llama's layers all the same."""
    if "speculators_model_type" in raw:
        return _speculators_layers(setting(raw, "transformer_layer_config", dict))
    layers = _llama_layers(raw) if raw.get("model_type") in (None, "llama") else layers_from_json(raw)
    has_bias, has_norm = (any(name.endswith(end) for name in tensors) for end in ("q_proj.bias", "q_norm.weight"))
    return dataclasses.replace(
        layers, qkv_bias=layers.out_bias or (layers.qkv_bias and has_bias), qk_norm=layers.qk_norm and has_norm
    )


def _llama_layers(raw: Json) -> LlamaConfig:
    """A Llama has no window, but a head of its layers may. Unless `layer_types` says which have it, all do."""
    layers = layers_from_json({**raw, **dict.fromkeys(_WINDOW_KEYS)})
    if raw.get("layer_types"):
        return _with_listed_windows(layers, raw)
    if raw.get("sliding_window") is None or not setting(raw, "use_sliding_window", bool, True):
        return layers
    kinds = ["sliding_attention"] * min(layers.num_layers, _MOST_TAPS)
    return _with_listed_windows(layers, {**raw, "layer_types": kinds})


def _speculators_layers(raw: Json) -> LlamaConfig:
    """The library gives a layer a window only where `layer_types` asks for it."""
    raw = {"model_type": "qwen3", **raw}
    if not raw.get("layer_types") and raw["model_type"] != "llama":
        return layers_from_json(raw)
    layers = layers_from_json({**raw, **dict.fromkeys(_WINDOW_KEYS)})
    return _with_listed_windows(layers, raw) if raw.get("layer_types") else layers


def _with_listed_windows(layers: LlamaConfig, raw: Json) -> LlamaConfig:
    kinds = raw["layer_types"]
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers.num_layers or any(kind not in known for kind in kinds):
        raise CheckpointError(f"layer_types must give each layer {' or '.join(known)}, not {kinds!r:.80}")
    if "sliding_attention" not in kinds:
        return layers
    window = min(setting(raw, "sliding_window", int), 2**31 - 1)
    return dataclasses.replace(layers, windows=tuple(window if kind == known[1] else None for kind in kinds))


def _bundled(checkpoint: Checkpoint) -> EagleConfig:
    target = checkpoint.config
    if "eagle" in target:  # early releases, whose head is built from the target's own settings
        config = _config(checkpoint, {**target, **setting(target, "eagle", dict)})
        if config.version == 3:
            raise CheckpointError("the key eagle does not say which layers an EAGLE-3 head reads; export the head")
        config = dataclasses.replace(config, norm_output=config.final_norm)
    else:
        inherited = {key: target.get(key) for key in ("hidden_size", "vocab_size", "max_position_embeddings")}
        config = _config(checkpoint, {**_saved_architecture(checkpoint), **inherited})
    # Training from stored states drops the target's layers, and keeps their count under a key of its own.
    count = "num_orig_hidden_layers" if "num_orig_hidden_layers" in target else "num_hidden_layers"
    return dataclasses.replace(config, target_layers=setting(target, count, int))


def _saved_architecture(checkpoint: Checkpoint) -> Json:
    """The head's settings from Model Optimizer's own file, with its layer outputs renumbered as inputs."""
    path = checkpoint.folder / files.MODELOPT_STATE
    files.refuse_impostor(path)
    with files.reading(path), zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        state = next_pickle(io.BytesIO(archive.read(f"{root}/data.pkl")), path)
        architecture = dict(state["modelopt_state_dict"])["eagle"]["config"]["eagle_architecture_config"]
        return architecture | {_TAP_IDS: sorted(layer + 1 for layer in architecture.get(_TAP_IDS) or ())}
