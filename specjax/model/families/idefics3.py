"""Idefics3 and SmolVLM: a Llama that reads an image as tiles, and once more as a whole."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.model.encoders import siglip
from specjax.model.encoders.encoder import EncoderPass
from specjax.model.encoders.media_encoder import FEATURE, Prepared, resized, section_of, token_id
from specjax.model.families.llama import Llama, LlamaConfig
from specjax.model.layers.linear import Linear
from specjax.model.weight_map import STANDARD_WEIGHTS, USUAL_ROOT, Names, Root, WeightMap

_VISION = siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_AROUND = "<fake_token_around_image>"


class TiledVision(siglip.Siglip):
    processor_class = "Idefics3ImageProcessorPil"

    def __init__(self, raw: Json, processor: Any, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(section_of(raw, self.section, _VISION), processor, dtype, rngs)
        self.factor = setting(raw, "scale_factor", int, 2)
        if self.side % self.factor:
            raise CheckpointError(f"scale_factor in config.json must divide the {self.side} patches of a tile's side")
        self.placeholder = token_id(raw, "image_token", 128_257)
        self.feature_width = setting(raw["text_config"], "hidden_size", int)
        self.features_per_tile = (self.side // self.factor) ** 2
        self.projection = Linear(self.width * self.factor**2, self.feature_width, dtype, rngs, split="replicated")

    def names(self, tensors: Collection[str]) -> Names:
        projection = {"projection.weight": ("model.connector.modality_projection.proj.weight",)}
        return self.tower_names("model.vision_model.") | projection

    def prepare(self, processor: Any, decoded: Any) -> Prepared:
        made = resized(processor, decoded, return_row_col_info=True)
        rows = made["rows"][0][0]
        features = [FEATURE] * self.features_per_tile
        parts: list[str | list[int]] = []
        for row in range(1, rows + 1):
            for column in range(1, made["cols"][0][0] + 1):
                parts += [f"{_AROUND}<row_{row}_col_{column}>", features]
            parts.append("\n\n" if row == rows else "\n")
        parts += [f"{_AROUND}<global-img>", features, _AROUND]
        return Prepared(self.pieces(made["pixel_values"][0]), parts)

    def end(self, state: EncoderPass, tapped: Sequence[Float[Array, "1 S W"]]) -> Float[Array, "N F"]:
        """Each square of patches becomes one feature."""
        side = self.side // self.factor
        squares = self.norm(state.x).reshape(side, self.factor, side, -1).swapaxes(1, 2)
        return self.projection(squares.reshape(side**2, -1), "xla")


class Idefics3(Llama):
    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    weight_map = WeightMap(
        STANDARD_WEIGHTS.block,
        roots=(USUAL_ROOT, Root("model.text_model", "lm_head")),
        ignored=("model.vision_model.", "model.connector."),
    )
    presets = {}  # noqa: RUF012
    media_encoders = (TiledVision,)

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        text = {"model_type": "llama"} | setting(raw, "text_config", dict)
        if text["model_type"] != "llama":
            raise CheckpointError(f"text_config in config.json must be a llama, not {text['model_type']!r:.60}")
        tied = setting(raw, "tie_word_embeddings", bool, False)
        return {key: value for key, value in text.items() if key != "architectures"} | {"tie_word_embeddings": tied}

    @classmethod
    def read_config(cls, settings: Json) -> LlamaConfig:
        return dataclasses.replace(super().read_config(settings), model_type="idefics3")
