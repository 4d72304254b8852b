"""Loading the image and audio encoders that a checkpoint has beside its language model."""

import dataclasses
from collections.abc import Collection
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint import files
from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.quantized.published import with_quantized_tensors
from specjax.checkpoint.settings import Json
from specjax.checkpoint.transformers_import import transformers_class
from specjax.errors import CheckpointError, ConfigError, brief
from specjax.model.encoders.media_encoder import MediaEncoder
from specjax.model.loading.layout import Layout
from specjax.model.registry import family_of

_NESTED = {"image": "image_processor", "audio": "feature_extractor"}


@dataclasses.dataclass(frozen=True)
class FoundEncoder:
    """What is known of one before any weights are read."""

    kind: type[MediaEncoder]
    processor: Any

    def load(self, checkpoint: Checkpoint, dtype: DTypeLike, *, progress: bool = False) -> MediaEncoder | None:
        """None if its tensors have been taken out of the checkpoint."""
        constructor: Any = self.kind
        with checkpoint.named_in_errors():
            abstract = nnx.eval_shape(lambda: constructor(checkpoint.config, self.processor, dtype, nnx.Rngs(0)))
        checkpoint = with_quantized_tensors(checkpoint)
        checkpoint = dataclasses.replace(checkpoint, tensors=abstract.completed(checkpoint.tensors))
        names = abstract.names(checkpoint.tensors)
        if not any(name in checkpoint.tensors for sources in names.values() for name in sources):
            return None
        # The language model's loader has accounted for the other tensors.
        return Layout(checkpoint, abstract, names, ignore=("",)).load(progress=progress)


def find_encoders(checkpoint: Checkpoint, without: Collection[str], overrides: Json) -> list[FoundEncoder]:
    """Those that config.json describes, and for which the folder says how inputs are prepared."""
    found = []
    for kind in family_of(checkpoint.config.get("model_type") or "llama").media_encoders:
        if kind.modality in without or kind.section not in checkpoint.config:
            continue
        processor = read_processor(checkpoint, kind.modality, kind.processor_class, overrides)
        if processor is not None:
            found.append(FoundEncoder(kind, processor))
    return found


def read_processor(checkpoint: Checkpoint, modality: str, class_name: str, overrides: Json) -> Any:
    """transformers' image processor or feature extractor, or None if the folder has no settings for one."""
    whole = checkpoint.folder / files.PROCESSOR_CONFIG
    alone = checkpoint.folder / files.PREPROCESSOR_CONFIG
    settings = files.read_json(whole).get(_NESTED[modality]) if whole.exists() else None
    if settings is None and not alone.exists():
        return None
    settings = files.read_json(alone) if settings is None else settings
    kind = transformers_class(class_name)
    known = set(getattr(getattr(kind, "valid_kwargs", None), "__annotations__", ()))
    if unknown := sorted(map(str, overrides.keys() - known)):
        raise ConfigError(f"In mm_processor_kwargs, {unknown[0]!r:.60} is not a setting of {class_name}")
    try:
        return kind.from_dict({**settings, **overrides})
    except Exception as error:  # its checks raise many types
        raise CheckpointError(f"{checkpoint.name}: {class_name} refuses its settings: {brief(error)}") from error
