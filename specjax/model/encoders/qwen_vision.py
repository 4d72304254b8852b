"""The vision transformer of Qwen3-VL and Qwen3.5. It reads an image whole, at its own size."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError, RequestError
from specjax.kernels.alone import activated
from specjax.model.encoders.encoder import EncoderPass, Inputs, Piece, layer_names, padded_size
from specjax.model.encoders.media_encoder import (
    FEATURE,
    MediaEncoder,
    PixelScale,
    Prepared,
    project,
    resized,
    section_of,
    token_id,
)
from specjax.model.layers.linear import Linear
from specjax.model.layers.norm import LayerNorm
from specjax.model.layers.plain import PlainConfig, activation_named
from specjax.model.layers.rope import RopeConfig, Rotation
from specjax.model.weight_map import Names, in_full

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
_LAYER = {
    "norm": ("norm1",),
    "qkv": ("attn.qkv",),
    "out": ("attn.proj",),
    "mlp.norm": ("norm2",),
    "mlp.up": ("mlp.linear_fc1",),
    "mlp.down": ("mlp.linear_fc2",),
}
_MERGER = {"norm": ("norm",), "up": ("linear_fc1",), "down": ("linear_fc2",)}
_OTHERS = {
    "patch_weight": ("patch_embed.proj.weight",),
    "patch_bias": ("patch_embed.proj.bias",),
    "positions": ("pos_embed.weight",),
}
_PREFIX = "model.visual."
_EPS = 1e-6
_LEAST_PATCHES = 256
_USUAL_PATCHES = (256, 512, 1024, 2048, 4096)  # up to about a million pixels


class _Merger(nnx.Module):
    """Each square of patches, which lie side by side, becomes one feature."""

    def __init__(self, normed: int, merged: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(normed, _EPS, dtype)
        self.up = Linear(merged, merged, dtype, rngs, split="replicated", bias=True)
        self.down = Linear(merged, outputs, dtype, rngs, split="replicated", bias=True)

    def __call__(self, x: Float[Array, "1 S W"]) -> Float[Array, "N H"]:
        normed = self.norm(x.reshape(-1, self.norm.weight.shape[0]))
        return self.down(activated("gelu", self.up(normed.reshape(-1, self.up.spec.inputs), "xla")), "xla")


class QwenVision(MediaEncoder):
    """As Qwen3.5 has it. A feature is the embedding, and then what is added after each of the first layers."""

    modality = "image"
    section = "vision_config"
    processor_class = "Qwen2VLImageProcessorPil"
    usual_placeholder = 248_056
    usual_sections: tuple[int, ...] = (11, 11, 10)

    def __init__(self, raw: Json, processor: Any, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        settings = section_of(raw, self.section, _DEFAULTS)
        width = setting(settings, "hidden_size", int)
        heads = setting(settings, "num_heads", int)
        config = PlainConfig(
            width=width,
            heads=heads,
            head_dim=width // heads,
            mlp_width=setting(settings, "intermediate_size", int),
            num_layers=setting(settings, "depth", int),
            eps=_EPS,
            activation=activation_named(settings["hidden_act"]),
        )
        super().__init__(config, dtype, rngs)
        hidden_size = setting(raw["text_config"], "hidden_size", int)
        patch = setting(settings, "patch_size", int)
        count = setting(settings, "num_position_embeddings", int)
        self.merge = setting(settings, "spatial_merge_size", int)
        if self.merge not in (1, 2, 4) or config.head_dim % 4:
            raise CheckpointError("vision_config needs a spatial_merge_size of 1, 2 or 4, and heads that 4 divides")
        self.placeholder = token_id(raw, "image_token", self.usual_placeholder)
        self.rope_sections = self._sections(raw["text_config"])
        self.encoder_taps = self.taps(settings)
        self.feature_width = hidden_size * (1 + len(self.encoder_taps))
        self.side = math.isqrt(count)
        self.rope = RopeConfig(setting(setting(settings, "rope_parameters", dict, {}), "rope_theta", float, 10_000.0))
        self.scale = PixelScale.of(processor)
        frames = setting(settings, "temporal_patch_size", int)
        self.patch_weight = nnx.Param(jnp.zeros((width, 3, frames, patch, patch), dtype))
        self.patch_bias = nnx.Param(jnp.zeros(width, dtype))
        self.positions = nnx.Param(jnp.zeros((count, width), dtype))
        merged = width * self.merge**2
        self.merger = _Merger(width, merged, hidden_size, dtype, rngs)
        self.deep_mergers = nnx.List([_Merger(merged, merged, hidden_size, dtype, rngs) for _ in self.encoder_taps])

    def taps(self, settings: Json) -> tuple[int, ...]:
        return ()

    def most_tokens(self, features: int) -> int:
        return padded_size(features * self.merge**2)

    def names(self, tensors: Collection[str]) -> Names:
        names = layer_names("encoder_layers", f"{_PREFIX}blocks", len(self.encoder_layers), _LAYER)
        names |= layer_names("deep_mergers", f"{_PREFIX}deepstack_merger_list", len(self.encoder_taps), _MERGER)
        return names | in_full(_MERGER, "merger.", f"{_PREFIX}merger.") | in_full(_OTHERS, "", _PREFIX)

    def prepare(self, processor: Any, decoded: Any) -> Prepared:
        made = resized(processor, decoded)
        patches = made["pixel_values"]
        if processor.merge_size != self.merge or patches.shape[1] != self._patch_values:
            raise RequestError("The image processor's patches are not the encoder's; check mm_processor_kwargs")
        _, height, width = made["image_grid_thw"][0].tolist()
        pixels = np.zeros((max(padded_size(len(patches)), _LEAST_PATCHES), patches.shape[1]), np.uint8)
        pixels[: len(patches)] = patches
        grid = height // self.merge, width // self.merge
        piece = Piece({"pixels": pixels, "grid": np.array([height, width], np.int32)}, math.prod(grid))
        return Prepared([piece], [[FEATURE] * piece.count], grid)

    def begin(self, inputs: Inputs) -> EncoderPass:
        pixels = inputs["pixels"]
        grid = inputs["grid"]
        square, within = jnp.divmod(jnp.arange(len(pixels)), self.merge**2)
        corners = jnp.stack(jnp.divmod(square, grid[1] // self.merge), axis=-1)
        places = self.merge * corners + jnp.stack(jnp.divmod(within, self.merge), axis=-1)
        x = project(self.scale(pixels.reshape(len(pixels), 3, -1)), self.patch_weight[...], self.patch_bias[...])
        x += self._stretched(places, grid).astype(x.dtype)
        # Half of each head's pairs turn with the row, and half with the column.
        turn = Rotation.by(places, self.rope, self.encoder_layers[0].config.head_dim // 2)
        rotation = Rotation(turn.cos.reshape(1, len(x), 1, -1), turn.sin.reshape(1, len(x), 1, -1))
        return EncoderPass(x[None], grid.prod(), rotation)

    def end(self, state: EncoderPass, tapped: Sequence[Float[Array, "1 S W"]]) -> Float[Array, "N F"]:
        deep = [merger(x) for merger, x in zip(self.deep_mergers, tapped, strict=True)]
        return jnp.concatenate([self.merger(state.x), *deep], axis=-1)

    def blank_inputs(self) -> list[Inputs]:
        grid = np.full(2, self.merge, np.int32)
        return [{"pixels": np.zeros((size, self._patch_values), np.uint8), "grid": grid} for size in _USUAL_PATCHES]

    @property
    def _patch_values(self) -> int:
        return math.prod(self.patch_weight.shape[1:])

    def _stretched(self, places: Int[Array, "S 2"], grid: Int[Array, " 2"]) -> Float[Array, "S W"]:
        """The learned square of positions, with its corners on the image's."""
        exact = places * (self.side - 1) / jnp.maximum(grid - 1, 1)
        low = jnp.floor(exact)
        total = jnp.zeros(())
        for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
            near = low + jnp.array(corner)
            row, column = jnp.clip(near.astype(jnp.int32), 0, self.side - 1).T
            total += (1 - jnp.abs(exact - near)).prod(axis=-1, keepdims=True) * self.positions[...][
                row * self.side + column
            ]
        return total

    def _sections(self, text: Json) -> tuple[int, ...]:
        rope = setting(text, "rope_parameters", dict, {}) | setting(text, "rope_scaling", dict, {})
        sections = rope.get("mrope_section") or list(self.usual_sections)
        if not (isinstance(sections, list) and len(sections) == 3 and all(type(each) is int for each in sections)):
            raise CheckpointError(f"mrope_section in config.json must be three integers, not {sections!r:.60}")
        return tuple(sections)
