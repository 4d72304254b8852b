"""Language models and drafters' networks. The names here are those that a family of your own is written with."""

from specjax.checkpoint.settings import setting
from specjax.kernels.invariant import stored
from specjax.model.config import ModelConfig
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Block, SandwichBlock
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.mlp import MLP
from specjax.model.loading.common_settings import common_fields, windows_by_layer
from specjax.model.registry import register_model
from specjax.model.target import Target
from specjax.model.transformer import Transformer
from specjax.model.weight_map import STANDARD_WEIGHTS

__all__ = [
    "MLP",
    "STANDARD_WEIGHTS",
    "Attention",
    "Block",
    "Linear",
    "ModelConfig",
    "Part",
    "SandwichBlock",
    "Target",
    "Transformer",
    "common_fields",
    "register_model",
    "setting",
    "stored",
    "windows_by_layer",
]
