"""SigLIP's vision transformer, which reads square tiles of one size. A family adds the projection that follows it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import UInt8

from specjax.checkpoint.settings import Json, setting
from specjax.errors import RequestError
from specjax.model.encoders.encoder import EncoderPass, Inputs, Piece, layer_names
from specjax.model.encoders.media_encoder import MediaEncoder, PixelScale, project
from specjax.model.layers.norm import LayerNorm
from specjax.model.layers.plain import PlainConfig, activation_named
from specjax.model.weight_map import in_full

_LAYER = {
    "norm": ("layer_norm1",),
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.out_proj",),
    "mlp.norm": ("layer_norm2",),
    "mlp.up": ("mlp.fc1",),
    "mlp.down": ("mlp.fc2",),
}
_OTHERS = {
    "patch_weight": ("embeddings.patch_embedding.weight",),
    "patch_bias": ("embeddings.patch_embedding.bias",),
    "positions": ("embeddings.position_embedding.weight",),
    "norm": ("post_layernorm",),
}
DEFAULTS = {
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class Siglip(MediaEncoder):
    modality = "image"
    section = "vision_config"

    features_per_tile: int

    def __init__(self, settings: Json, processor: Any, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = setting(settings, "hidden_size", int)
        heads = setting(settings, "num_attention_heads", int)
        config = PlainConfig(
            width=width,
            heads=heads,
            head_dim=width // heads,
            mlp_width=setting(settings, "intermediate_size", int),
            num_layers=setting(settings, "num_hidden_layers", int),
            eps=setting(settings, "layer_norm_eps", float),
            activation=activation_named(settings["hidden_act"]),
        )
        super().__init__(config, dtype, rngs)
        self.width = width
        self.tile = setting(settings, "image_size", int)
        self.patch = setting(settings, "patch_size", int)
        self.side = self.tile // self.patch
        self.scale = PixelScale.of(processor)
        self.patch_weight = nnx.Param(jnp.zeros((width, 3, self.patch, self.patch), dtype))
        self.patch_bias = nnx.Param(jnp.zeros(width, dtype))
        self.positions = nnx.Param(jnp.zeros((self.side**2, width), dtype))
        self.norm = LayerNorm(width, config.eps, dtype)

    def tower_names(self, prefix: str) -> dict[str, tuple[str, ...]]:
        layers = layer_names("encoder_layers", f"{prefix}encoder.layers", len(self.encoder_layers), _LAYER)
        return layers | in_full(_OTHERS, "", prefix)

    def pieces(self, tiles: UInt8[np.ndarray, "n 3 T T"]) -> list[Piece]:
        if tiles.shape[1:] != (3, self.tile, self.tile):
            raise RequestError(
                f"The image processor made tiles of {tiles.shape[2]} x {tiles.shape[3]} pixels, and the encoder reads "
                f"{self.tile} x {self.tile}; check mm_processor_kwargs and preprocessor_config.json"
            )
        return [Piece({"pixels": tile.astype(np.uint8)}, self.features_per_tile) for tile in tiles]

    def begin(self, inputs: Inputs) -> EncoderPass:
        side = self.side
        covered = inputs["pixels"][:, : side * self.patch, : side * self.patch]
        patches = covered.reshape(3, side, self.patch, side, self.patch).transpose(1, 3, 0, 2, 4)
        x = project(self.scale(patches.reshape(side**2, 3, -1)), self.patch_weight[...], self.patch_bias[...])
        return EncoderPass((x + self.positions[...])[None], jnp.int32(side**2))

    def blank_inputs(self) -> list[Inputs]:
        return [{"pixels": np.zeros((3, self.tile, self.tile), np.uint8)}]
