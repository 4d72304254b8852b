"""Finding, reading and converting checkpoints."""

from specjax.model.checkpoint.config import config_from_json, read_config
from specjax.model.checkpoint.conversion import convert
from specjax.model.checkpoint.folder import Checkpoint, open_checkpoint, stored_dtype
from specjax.model.checkpoint.kinds import load_model, open_target, target_config
from specjax.model.checkpoint.layout import Layout
from specjax.model.checkpoint.llama import layer_names, llama_layout
from specjax.model.checkpoint.tensor import Tensor

__all__ = [
    "Checkpoint",
    "Layout",
    "Tensor",
    "config_from_json",
    "convert",
    "layer_names",
    "llama_layout",
    "load_model",
    "open_checkpoint",
    "open_target",
    "read_config",
    "stored_dtype",
    "target_config",
]
