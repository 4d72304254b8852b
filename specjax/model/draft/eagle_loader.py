"""Where the libraries that train EAGLE heads keep their weights."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jax.typing import DTypeLike

from specjax.checkpoint.folder import Checkpoint, chosen_dtype
from specjax.checkpoint.tensor import Tensor
from specjax.errors import CheckpointError, DrafterError
from specjax.model.config import ModelConfig
from specjax.model.draft.eagle import EagleConfig, EagleHead, abstract_head, standard_taps
from specjax.model.draft.eagle_config import BUNDLED, MASK_STATES, head_prefix, is_wrapped, read_eagle_config, unwrapped
from specjax.model.draft.vocabulary import check_token_ids
from specjax.model.loading.layout import Layout
from specjax.model.target import FINAL_STATE
from specjax.model.weight_map import STANDARD_WEIGHTS, Names

_TARGET_PREFIXES = ("model.", "lm_head.")


def is_eagle(checkpoint: Checkpoint) -> bool:
    """Whether it holds a head, with its target or without. `architectures` cannot tell: it often says Llama."""
    names = checkpoint.tensors
    if head_prefix(checkpoint) or "eagle" in str(checkpoint.config.get("speculators_model_type")):
        return True
    if is_wrapped(checkpoint) or "midlayer.hidden_norm.weight" in names or "layers.0.hidden_norm.weight" in names:
        return True
    # DFlash has `fc` and `layers` too, and a `hidden_norm` beside them.
    return "fc.weight" in names and "layers.0.mlp.up_proj.weight" in names and "hidden_norm.weight" not in names


def eagle_prefixes(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The `drafter_prefixes` with which to load the target from this checkpoint. Empty unless it holds both."""
    return (BUNDLED,) if head_prefix(checkpoint) else ()


def named_target(checkpoint: Checkpoint) -> str | None:
    """The hub id or the folder of the target that a head was trained for, if it says."""
    match checkpoint.config:
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}} if name:
            return name
    return None


def load_eagle(
    checkpoint: Checkpoint,
    target: ModelConfig,
    dtype: DTypeLike | None = None,
    *,
    taps: Sequence[int] | None = None,
    progress: bool = False,
) -> EagleHead:
    """Load a head, unless it was made for another target. `taps` overrides the layers whose inputs EAGLE-3 reads."""
    config = read_eagle_config(checkpoint)
    if taps is not None:
        config = _with_taps(config, taps)
    config.check_fits(target)
    config = dataclasses.replace(config, taps=config.taps or standard_taps(target.num_layers))
    return _layout(checkpoint, config, dtype).load(progress=progress)


def eagle_layout(checkpoint: Checkpoint, dtype: DTypeLike | None = None) -> Layout[EagleHead]:
    """It needs no target, so the taps of a head that does not name them stay open."""
    return _layout(checkpoint, read_eagle_config(checkpoint), dtype)


def _with_taps(config: EagleConfig, taps: Sequence[int]) -> EagleConfig:
    if config.taps == (FINAL_STATE,):
        raise DrafterError("This EAGLE head reads the target's final state, and has no use for taps")
    count = config.tap_count
    if not isinstance(taps, Sequence) or len(taps) != count or not all(type(n) is int and n >= 0 for n in taps):
        raise DrafterError(f"taps must be {count} layer numbers for this EAGLE head, not {taps!r}")
    return dataclasses.replace(config, taps=tuple(taps), target_layers=None)


def _layout(checkpoint: Checkpoint, config: EagleConfig, dtype: DTypeLike | None) -> Layout[EagleHead]:
    checkpoint = _with_flat_mask(unwrapped(checkpoint))
    prefix = head_prefix(checkpoint)
    _check_vocabulary_map(checkpoint, prefix, config)
    # The map has just been checked. A final norm may be saved even if it is switched off.
    unused = ("t2d", "d2t", "norm.weight") if config.version == 3 else ("t2d", "d2t")
    ignore = tuple(prefix + name for name in unused) + (_TARGET_PREFIXES if prefix else ())
    abstract = abstract_head(config, chosen_dtype(checkpoint, dtype))
    first = "midlayer." if any(name.startswith(f"{prefix}midlayer.") for name in checkpoint.tensors) else "layers.0."
    return Layout(checkpoint, abstract, eagle_names(config, prefix, first), ignore)


def _with_flat_mask(checkpoint: Checkpoint) -> Checkpoint:
    """Trainers give that vector one or two further axes."""
    mask = checkpoint.tensors.get(MASK_STATES)
    if mask is None or len(mask.shape) == 1:
        return checkpoint
    flat = Tensor((math.prod(mask.shape),), mask.dtype, lambda rows: mask.read().reshape(-1)[rows])
    return dataclasses.replace(checkpoint, tensors={**checkpoint.tensors, MASK_STATES: flat})


def eagle_names(config: EagleConfig, prefix: str = "", first: str = "midlayer.") -> Names:
    names = STANDARD_WEIGHTS.block_names("first.", first) | {
        "embedding.weight": ("embed_tokens.weight",),
        "input_norm.weight": ("input_norm.weight",),
        "fc.weight": ("fc.weight",),
        "fc.bias": ("fc.bias",),
        "first.state_norm.weight": (f"{first}hidden_norm.weight",),
        "norm.weight": ("norm.weight",),
        "head.weight": ("lm_head.weight",),
        "offsets": ("d2t",),
        "mask_states": (MASK_STATES,),
    }
    for index in range(config.tap_count):
        names[f"tap_norms.{index}.weight"] = (f"fc_norm.{index}.weight",)
    for index in range(1, config.layers.num_layers):
        names |= STANDARD_WEIGHTS.block_names(f"later.{index - 1}.", f"layers.{index}.")
    return {path: tuple(prefix + name for name in parts) for path, parts in names.items()}


def _check_vocabulary_map(checkpoint: Checkpoint, prefix: str, config: EagleConfig) -> None:
    d2t, t2d = (checkpoint.tensors.get(prefix + name) for name in ("d2t", "t2d"))
    size, drafted = config.layers.vocab_size, config.draft_vocab_size or config.layers.vocab_size
    if d2t is None:
        return  # if the head needs one, the layout says so
    if d2t.shape != (drafted,) or d2t.dtype.kind not in "iu":
        raise CheckpointError(f"{checkpoint.name} has d2t as {d2t.dtype}{list(d2t.shape)}, not as {drafted} integers")
    offsets = d2t.read().astype(np.int64)
    ids = np.arange(drafted) + offsets
    check_token_ids(ids, size, f"d2t in {checkpoint.name}")
    if drafted == size and offsets.any():
        raise CheckpointError(f"{checkpoint.name} has a d2t that reorders the whole vocabulary, which is not supported")
    if drafted < size and t2d and not np.array_equal(t2d.read(), np.isin(np.arange(size), ids)):
        raise CheckpointError(f"{checkpoint.name} has a t2d that marks other tokens than its d2t leads to")
