"""What a checkpoint holds: a language model, a drafter's network, or both."""

from pathlib import Path
from typing import Literal

from jax.typing import DTypeLike

from specjax.errors import CheckpointError
from specjax.model.checkpoint.dflash import dflash_layout, is_dflash
from specjax.model.checkpoint.eagle import eagle_layout, eagle_prefixes, is_eagle, named_target
from specjax.model.checkpoint.folder import Checkpoint, open_checkpoint
from specjax.model.checkpoint.llama import llama_layout
from specjax.model.checkpoint.medusa import MEDUSA_PREFIXES, is_medusa, medusa_layout
from specjax.model.llama import Llama

type HeadKind = Literal["Medusa", "DFlash", "EAGLE"]

_LAYOUTS = {"Medusa": medusa_layout, "DFlash": dflash_layout, "EAGLE": eagle_layout}


def load_model(source: str | Path | Checkpoint, dtype: DTypeLike | None = None, *, progress: bool = False) -> Llama:
    """Load a language model onto the default device, in `dtype` or else as it is stored."""
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source)
    return llama_layout(checkpoint, dtype, _head_prefixes(checkpoint)).load(progress=progress)


def head_kind(checkpoint: Checkpoint) -> HeadKind | None:
    """The kind of drafter in it, or None for a language model alone."""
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


def check_loadable(checkpoint: Checkpoint) -> None:
    """Raise unless every network in it could be loaded."""
    if kind := head_kind(checkpoint):
        _LAYOUTS[kind](checkpoint).check()
    if kind is None or _holds_a_target(checkpoint):
        llama_layout(checkpoint, None, _head_prefixes(checkpoint)).check()


def _holds_a_target(checkpoint: Checkpoint) -> bool:
    return "model.norm.weight" in checkpoint.tensors
