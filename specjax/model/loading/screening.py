"""What config.json alone shows of a checkpoint, so that one that cannot load is refused before it is downloaded."""

from typing import Literal

from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.settings import Json
from specjax.errors import CheckpointError, DrafterError
from specjax.model.config import ModelConfig
from specjax.model.draft.assistant_loader import is_assistant, read_assistant_config
from specjax.model.draft.dflash_loader import is_dflash, read_dflash_config
from specjax.model.draft.eagle_config import MOST_LAYERS, check_eagle_settings
from specjax.model.loading.config import read_config

type HeadKind = Literal["Medusa", "DFlash", "EAGLE", "Gemma 4 assistant"]


def declared_kind(checkpoint: Checkpoint) -> HeadKind | None:
    """The kind of a drafter that is saved alone, if its settings say. Those of EAGLE-1 are a language model's."""
    raw = checkpoint.config
    architectures = str(raw.get("architectures")).lower()
    if raw.get("model_type") == "medusa" or raw.get("architectures") == ["MedusaModel"]:
        return "Medusa"
    if is_assistant(checkpoint):
        return "Gemma 4 assistant"
    if is_dflash(checkpoint):
        return "DFlash"
    is_eagle = "speculators_model_type" in raw or "eagle3" in architectures
    return "EAGLE" if is_eagle or ("draft_vocab_size" in raw and "eagle" not in architectures) else None


def says_nothing(checkpoint: Checkpoint) -> bool:
    """Medusa's own settings describe no model, and lie beside the heads alone or beside a whole model."""
    raw = checkpoint.config
    if declared_kind(checkpoint) or "num_attention_heads" in raw:
        return False
    return "model_type" not in raw or "base_model_name_or_path" in raw or "medusa_num_heads" in raw


def is_language_model(checkpoint: Checkpoint) -> bool:
    """True only where that is certain: one of very few layers may be an EAGLE head."""
    if declared_kind(checkpoint) or says_nothing(checkpoint) or "medusa_num_heads" in checkpoint.config:
        return False
    layers = checkpoint.config.get("num_hidden_layers")
    return type(layers) is not int or layers > MOST_LAYERS


def screen(checkpoint: Checkpoint) -> None:
    """Raise if its settings fit no network that specjax has."""
    kind = declared_kind(checkpoint)
    if kind == "DFlash":
        read_dflash_config(checkpoint)
    elif kind == "Gemma 4 assistant":
        read_assistant_config(checkpoint)
    elif kind == "EAGLE":
        check_eagle_settings(checkpoint)
    elif kind == "Medusa" or says_nothing(checkpoint):
        return  # Medusa's shape is read off its tensors
    elif is_language_model(checkpoint) or not _may_be_eagle(checkpoint):
        read_config(checkpoint)


def _may_be_eagle(checkpoint: Checkpoint) -> bool:
    try:
        check_eagle_settings(checkpoint)
    except CheckpointError:
        return False
    return True


def check_head_fits(checkpoint: Checkpoint, target: ModelConfig) -> None:
    """The sizes that a drafter's settings share with its target's."""
    if is_assistant(checkpoint):
        read_assistant_config(checkpoint).sources(target)
        return
    raw = checkpoint.config
    nested = raw.get("transformer_layer_config")
    layers: Json = nested if isinstance(nested, dict) else raw
    for what, made_for, found in (
        ("hidden size", raw.get("target_hidden_size") or layers.get("hidden_size"), target.hidden_size),
        ("vocabulary size", layers.get("vocab_size"), target.vocab_size),
    ):
        if made_for not in (None, found):
            raise DrafterError(
                f"{checkpoint.name} was made for a target with a {what} of {made_for!r:.20}, and this one has {found}. "
                "Use a drafter that was trained for this model."
            )
