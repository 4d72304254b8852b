"""Gemma 3. Most layers have a sliding window, and a RoPE of their own."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.model.config import ModelConfig
from specjax.model.encoders import siglip
from specjax.model.encoders.encoder import EncoderPass
from specjax.model.encoders.media_encoder import FEATURE, Prepared, prefix_in, resized, section_of, token_id
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import SandwichBlock
from specjax.model.layers.mlp import MLP
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.rope import RopeConfig
from specjax.model.loading.common_settings import FULL, SLIDING, common_fields, windows_by_layer
from specjax.model.loading.rope_config import rope_from_json
from specjax.model.presets import sizes
from specjax.model.transformer import Transformer
from specjax.model.weight_map import STANDARD_WEIGHTS, USUAL_ROOT, Names, Root, WeightMap, in_full

_LARGE = {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_SMALL = {"vocab_size": 262_144, "sliding_window": 512, "max_position_embeddings": 32_768}
_VISION = siglip.DEFAULTS | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
_PROJECTOR = {"pooled_norm": ("mm_soft_emb_norm",), "projection": ("mm_input_projection_weight",)}
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_NORMS = {
    "after_attention": ("post_attention_layernorm",),
    "mlp.norm": ("pre_feedforward_layernorm",),
    "after_mlp": ("post_feedforward_layernorm",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3Config(ModelConfig):
    attention_scale: float
    attention_bias: bool
    local_rope: RopeConfig
    local_layers: tuple[bool, ...]  # as trained, whatever windows a user gives the layers

    def rope_of(self, layer: int) -> RopeConfig:
        return self.local_rope if self.local_layers[layer] else self.rope


class PooledVision(siglip.Siglip):
    processor_class = "Gemma3ImageProcessorPil"
    attends_both_ways = True

    def __init__(self, raw: Json, processor: Any, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(section_of(raw, self.section, _VISION), processor, dtype, rngs)
        self.features_per_tile = setting(raw, "mm_tokens_per_image", int, 256)
        self.pooled_side = math.isqrt(self.features_per_tile)
        if self.pooled_side**2 != self.features_per_tile or self.side % self.pooled_side:
            raise CheckpointError("mm_tokens_per_image in config.json must be a square, whose side divides a tile's")
        self.placeholder = token_id(raw, "boi_token", 255_999)
        self.closer = token_id(raw, "eoi_token", 256_000)
        self.feature_width = setting(raw["text_config"], "hidden_size", int)
        self.pooled_norm = RMSNorm(self.width, self.norm.eps, dtype, zero_centered=True)
        self.projection = nnx.Param(jnp.zeros((self.width, self.feature_width), dtype))

    def names(self, tensors: Collection[str]) -> Names:
        root = prefix_in(tensors, "vision_tower.", "model.vision_tower.").removesuffix("vision_tower.")
        tower = prefix_in(tensors, f"{root}vision_tower.vision_model.", f"{root}vision_tower.")
        return self.tower_names(tower) | in_full(_PROJECTOR, "", f"{root}multi_modal_projector.")

    def prepare(self, processor: Any, decoded: Any) -> Prepared:
        """With `do_pan_and_scan`, a long image is followed by crops of it."""
        unset = {name: value for name, value in _PAN_AND_SCAN.items() if getattr(processor, name, None) is None}
        pieces = self.pieces(resized(processor, decoded, **unset)["pixel_values"])
        one: list[str | list[int]] = [
            "\n\n",
            [self.placeholder, *[FEATURE] * self.features_per_tile, self.closer],
            "\n\n",
        ]
        if len(pieces) == 1:
            return Prepared(pieces, one)
        crops = [*one, *[" ", *one] * (len(pieces) - 2)]
        return Prepared(
            pieces, ["Here is the original image ", *one, " and here are some crops to help you see better ", *crops]
        )

    def end(self, state: EncoderPass, tapped: Sequence[Float[Array, "1 S W"]]) -> Float[Array, "N F"]:
        square = self.pooled_side, self.side // self.pooled_side
        pooled = self.norm(state.x).reshape(*square, *square, -1).mean(axis=(1, 3)).reshape(self.features_per_tile, -1)
        return jnp.dot(self.pooled_norm(pooled), self.projection[...], precision="highest")


class Gemma3(Transformer):
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    weight_map = WeightMap(
        STANDARD_WEIGHTS.with_block(_NORMS).block,
        roots=(
            USUAL_ROOT,
            Root("language_model.model", "language_model.lm_head"),
            Root("model.language_model", "lm_head"),
        ),
        ignored=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
    )
    media_encoders = (PooledVision,)
    presets: ClassVar[Mapping[str, Json]] = {
        "gemma-3-1b": _SMALL | sizes(26, 1152, 6912, 4, 1),
        "gemma-3-4b": _LARGE | sizes(34, 2560, 10_240, 8, 4),
        "gemma-3-12b": _LARGE | sizes(48, 3840, 15_360, 16, 8),
        "gemma-3-27b": _LARGE | sizes(62, 5376, 21_504, 32, 16) | {"head_dim": 128, "query_pre_attn_scalar": 168},
    }

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        if raw["model_type"] == "gemma3_text":
            return raw
        text = setting(raw, "text_config", dict)
        tied = setting(raw, "tie_word_embeddings", bool, setting(text, "tie_word_embeddings", bool, True))
        # transformers does not cap the logits of a model that has a vision tower.
        return text | {"model_type": "gemma3_text", "tie_word_embeddings": tied, "final_logit_softcapping": None}

    @classmethod
    def read_config(cls, settings: Json) -> Gemma3Config:
        for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
            if settings.get(key):
                raise CheckpointError(f"{key} in config.json is not supported")
        ropes = settings["rope_parameters"]
        fields = common_fields(
            {**settings, "rope_parameters": ropes[FULL], "hidden_act": settings["hidden_activation"]}
        )
        windows = windows_by_layer(settings)
        return Gemma3Config(
            **fields,
            windows=windows,
            zero_centered_norms=True,
            embedding_scale=fields["hidden_size"] ** 0.5,
            logit_cap=setting(settings, "final_logit_softcapping", float, 0.0) or None,
            attention_scale=setting(settings, "query_pre_attn_scalar", float) ** -0.5,
            attention_bias=setting(settings, "attention_bias", bool, False),
            local_rope=rope_from_json({"rope_parameters": ropes[SLIDING]}, fields["max_positions"]),
            local_layers=tuple(kind == SLIDING for kind in settings["layer_types"]),
        )

    @classmethod
    def create_block(cls, config: Gemma3Config, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> SandwichBlock:
        bias = config.attention_bias
        return SandwichBlock(
            norm=config.create_norm(dtype),
            attention=Attention(
                config, dtype, rngs, qkv_bias=bias, out_bias=bias, qk_norm=True, scale=config.attention_scale
            ),
            after_attention=config.create_norm(dtype),
            mlp=MLP(config, dtype, rngs),
            after_mlp=config.create_norm(dtype),
        )
