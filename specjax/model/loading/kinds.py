"""What a checkpoint holds: a language model, a drafter's network, or both."""

from collections.abc import Mapping
from pathlib import Path

from jax.typing import DTypeLike

from specjax.checkpoint.folder import Checkpoint, find_checkpoint
from specjax.checkpoint.tensor import Tensor, float_dtype
from specjax.errors import CheckpointError
from specjax.kernels.matmul.quantized import Scheme
from specjax.kernels.matmul.rounding import scheme_named
from specjax.model.config import ModelConfig
from specjax.model.draft.assistant_loader import assistant_layout, is_assistant
from specjax.model.draft.dflash_loader import dflash_layout, is_dflash
from specjax.model.draft.eagle_config import is_wrapped
from specjax.model.draft.eagle_loader import eagle_layout, eagle_prefixes, is_eagle, named_target
from specjax.model.draft.medusa_loader import MEDUSA_PREFIXES, is_medusa, medusa_layout
from specjax.model.loading.config import read_config
from specjax.model.loading.layout import Layout
from specjax.model.loading.screening import HeadKind, declared_kind, says_nothing
from specjax.model.loading.target import model_layout, quantized_embeddings, quantized_model
from specjax.model.transformer import Transformer

_LAYOUTS = {
    "Medusa": medusa_layout,
    "DFlash": dflash_layout,
    "EAGLE": eagle_layout,
    "Gemma 4 assistant": assistant_layout,
}


def load_model(
    source: str | Path | Checkpoint,
    dtype: DTypeLike | None = None,
    *,
    quantization: str | None = None,
    quantize_embeddings: bool = False,
    revision: str | None = None,
    progress: bool = False,
) -> Transformer:
    """Load a language model onto the default device, in `dtype` or else as it is stored.

    `quantization` is a scheme such as "int8", and packs each matrix as it is read. `quantize_embeddings` packs the
    embedding tables in int8. `revision` is the commit, tag or branch of a hub id.
    """
    dtype = None if dtype is None else float_dtype(dtype)
    scheme = None if quantization is None else scheme_named(quantization)
    checkpoint = source if isinstance(source, Checkpoint) else open_target(source, revision=revision)
    return target_layout(checkpoint, dtype, scheme, embeddings=quantize_embeddings).load(progress=progress)


def open_target(source: str | Path, *, revision: str | None = None) -> Checkpoint:
    """`open_checkpoint` for a language model. One that its settings rule out is not downloaded."""
    return find_target(source, revision).with_weights()


def find_target(source: str | Path, revision: str | None = None) -> Checkpoint:
    """`find_checkpoint` for a language model, with enough of it at hand for `target_config`."""
    checkpoint = find_checkpoint(source, revision)
    if says_nothing(checkpoint) and "base_model_name_or_path" in checkpoint.config:
        return checkpoint.with_weights()
    if checkpoint.on_hub:
        target_config(checkpoint)
    return checkpoint


def target_config(checkpoint: Checkpoint) -> ModelConfig:
    """A drafter alone is refused as that, and not for an architecture that no model has."""
    _head_prefixes(checkpoint)
    return read_config(checkpoint)


def target_layout(
    checkpoint: Checkpoint, dtype: DTypeLike | None, quantization: str | None, *, embeddings: bool = False
) -> Layout[Transformer]:
    scheme = None if quantization is None else scheme_named(quantization)
    layout = model_layout(checkpoint, dtype, _head_prefixes(checkpoint))
    if embeddings:
        layout = quantized_embeddings(layout)
    return layout if scheme is None else quantized_model(layout, scheme)


def head_kind(checkpoint: Checkpoint) -> HeadKind | None:
    """The kind of drafter in it, or None for a language model alone."""
    if checkpoint.on_hub or is_assistant(checkpoint):
        return declared_kind(checkpoint)
    if is_medusa(checkpoint):
        return "Medusa"
    return "DFlash" if is_dflash(checkpoint) else "EAGLE" if is_eagle(checkpoint) else None


def _head_prefixes(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The tensors to leave when loading the language model from it. A drafter alone is refused."""
    if (kind := head_kind(checkpoint)) is None:
        return ()
    if not _holds_a_target(checkpoint):
        target = named_target(checkpoint) or "the model that it was trained for"
        raise CheckpointError(f"{checkpoint.name} is a drafter ({kind}); pass it as the drafter of {target}")
    return MEDUSA_PREFIXES if kind == "Medusa" else eagle_prefixes(checkpoint)


def loadable_tensors(
    checkpoint: Checkpoint, scheme: Scheme | None, *, embeddings: bool = False
) -> Mapping[str, Tensor]:
    """Its tensors as the loader would read them. Raises unless every network in it could be loaded."""
    layout: Layout
    if embeddings and head_kind(checkpoint) and not _holds_a_target(checkpoint):
        raise CheckpointError(f"{checkpoint.name} is a drafter, and quantize_embeddings is for a language model")
    if kind := head_kind(checkpoint):
        layout = _LAYOUTS[kind](checkpoint)
        layout.check()
        checkpoint = checkpoint if scheme is None else layout.quantized(scheme).checkpoint
    if kind is None or _holds_a_target(checkpoint):
        layout = target_layout(checkpoint, None, scheme, embeddings=embeddings)
        layout.check()
        checkpoint = layout.checkpoint
    return checkpoint.tensors


def _holds_a_target(checkpoint: Checkpoint) -> bool:
    return "model.norm.weight" in checkpoint.tensors and not is_wrapped(checkpoint) and not is_assistant(checkpoint)
