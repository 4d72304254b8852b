"""Drafters that resemble DFlash or EAGLE-3, and have parts that specjax lacks."""

import dataclasses

from specjax.checkpoint.folder import Checkpoint
from specjax.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class _Kind:
    name: str
    parts: str
    keys: tuple[str, ...] = ()  # settings that only it switches on
    tensors: tuple[str, ...] = ()  # how the names of its own tensors start


_KINDS = {
    "dspark": _Kind(
        "DSpark",
        "Markov and confidence heads",
        keys=("markov_rank", "enable_confidence_head"),
        tensors=("markov_head.", "confidence_head."),
    ),
    "dflash2": _Kind("DFlash2", "convolutions and selector", ("selector_rank",), ("candidate_selector.",)),
    "peagle": _Kind("P-EAGLE", "parallel drafting", ("parallel_drafting",), ("mask_hidden",)),
    "domino": _Kind("Domino", "correction head"),
    "lilicorr": _Kind("LiLiCorr", "reranker"),
}


def refuse_later_drafters(checkpoint: Checkpoint) -> None:
    raw = checkpoint.config
    nested = raw.get("dflash_config")
    options = raw | nested if isinstance(nested, dict) else raw
    labels = [options.get("speculators_model_type"), options.get("projector_type")]
    # DeepSpec saves plain DFlash with DSpark's class, and with its heads switched off.
    architectures = str(raw.get("architectures")).lower().replace("dspark", "")
    for word, kind in _KINDS.items():
        if (
            word in labels
            or word in architectures
            or any(options.get(key) for key in kind.keys)
            or any(name.startswith(kind.tensors) for name in checkpoint.tensors)
        ):
            raise CheckpointError(
                f"{checkpoint.name} is a {kind.name} drafter, whose {kind.parts} specjax lacks; "
                "use an EAGLE-3 or DFlash drafter"
            )
