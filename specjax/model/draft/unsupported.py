"""Drafters that resemble DFlash, and have parts that specjax lacks."""

from specjax.checkpoint.folder import Checkpoint
from specjax.errors import CheckpointError

_MISSING_PARTS = {"Domino": "correction head", "LiLiCorr": "reranker"}


def refuse_later_drafters(checkpoint: Checkpoint) -> None:
    raw = checkpoint.config
    nested = raw.get("dflash_config")
    options = raw | nested if isinstance(nested, dict) else raw
    labels = [options.get("speculators_model_type"), options.get("projector_type")]
    architectures = str(raw.get("architectures")).lower()
    for name, parts in _MISSING_PARTS.items():
        if name.lower() in labels or name.lower() in architectures:
            raise CheckpointError(
                f"{checkpoint.name} is a {name} drafter, whose {parts} specjax lacks; "
                "use a DSpark, DFlash2, DFlash or EAGLE-3 drafter"
            )
