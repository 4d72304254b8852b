"""ChatGLM as its publisher stores it. From ChatGLM2 on, it has GLM-4's layers under other names."""

import dataclasses
from typing import Any

from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.model.config import ModelConfig
from specjax.model.families import chatglm_6b
from specjax.model.families.glm4 import Glm4, Glm4Config
from specjax.model.layers.block import Layer
from specjax.model.layers.rope import LinearScaling
from specjax.model.transformer import Transformer
from specjax.model.weight_map import Root, WeightMap

# The value that each must have, and the one that the publisher's code gives it if it is left out.
_FIXED = {
    "rmsnorm": (True, True),
    "post_layer_norm": (True, True),
    "multi_query_attention": (True, False),
    "add_bias_linear": (False, False),
    "apply_residual_connection_post_layernorm": (False, False),
}
_RATIO_OF_CHATGLM2 = 16


class _Root(Root):
    @property
    def embedding_weight(self) -> str:
        return "transformer.embedding.word_embeddings.weight"


class ChatGlm(Transformer):
    architectures = ("ChatGLMModel", "ChatGLMForConditionalGeneration")
    weight_map = WeightMap(
        {
            "norm": ("input_layernorm",),
            "attention.qkv": ("self_attention.query_key_value",),
            "attention.out": ("self_attention.dense",),
            "mlp.norm": ("post_attention_layernorm",),
            "mlp.gate_up": ("mlp.dense_h_to_4h",),
            "mlp.down": ("mlp.dense_4h_to_h",),
        },
        roots=(_Root("transformer.encoder", "transformer.output_layer", norm="final_layernorm"),),
        ignored=("transformer.rotary_pos_emb.",),
    )

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        """With the keys that other families have, beside its own."""
        _refuse_other_forms(raw)
        sizes = {
            "num_hidden_layers": setting(raw, "num_layers", int, 28),
            "hidden_size": setting(raw, "hidden_size", int, 4096),
            "num_attention_heads": setting(raw, "num_attention_heads", int, 32),
        }
        if chatglm_6b.is_first_form(raw):
            return {**raw, **sizes}
        return {
            **raw,
            **sizes,
            "vocab_size": setting(raw, "padded_vocab_size", int, 65_024),
            "intermediate_size": setting(raw, "ffn_hidden_size", int, 13_696),
            "num_key_value_heads": setting(raw, "multi_query_group_num", int, 1),
            "head_dim": setting(raw, "kv_channels", int, 128),
            "max_position_embeddings": setting(raw, "seq_length", int, 2048),
            "rms_norm_eps": setting(raw, "layernorm_epsilon", float, 1e-5),
            "attention_bias": setting(raw, "add_qkv_bias", bool, False),
            "partial_rotary_factor": 0.5,
            "tie_word_embeddings": False,
        }

    @classmethod
    def read_config(cls, settings: Json) -> ModelConfig:
        if chatglm_6b.is_first_form(settings):
            return chatglm_6b.read_config(settings)
        config = Glm4.read_config(settings)
        ratio = setting(settings, "rope_ratio", float, 1.0)
        if ratio != 1 and _divides_positions(settings, ratio):
            return dataclasses.replace(config, rope=dataclasses.replace(config.rope, scaling=LinearScaling(ratio)))
        return dataclasses.replace(config, rope=dataclasses.replace(config.rope, theta=config.rope.theta * ratio))

    @classmethod
    def create_block(cls, config: Any, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Layer:
        if isinstance(config, Glm4Config):
            return Glm4.create_block(config, index, dtype, rngs)
        return chatglm_6b.ChatGlm6BBlock(config, dtype, rngs)

    @classmethod
    def weights_of(cls, config: Any) -> WeightMap:
        return cls.weight_map if isinstance(config, Glm4Config) else chatglm_6b.WEIGHTS


def _refuse_other_forms(raw: Json) -> None:
    fixed = {} if chatglm_6b.is_first_form(raw) else _FIXED
    for key, (needed, default) in fixed.items():
        if setting(raw, key, bool, default) != needed:
            raise CheckpointError(f"{key} in config.json is supported only as {str(needed).lower()}")
    for key in ("quantization_bit", "pre_seq_len", "vision_config"):
        if raw.get(key):
            raise CheckpointError(f"{key} in config.json is not supported")


def _divides_positions(settings: Json, ratio: float) -> bool:
    """ChatGLM2 divides positions by `rope_ratio`, and the later models multiply RoPE's base by it."""
    name = str(settings.get("_name_or_path", "")).lower()
    if "chatglm2" in name or "chatglm3" in name or "glm-4" in name:
        return "chatglm2" in name
    if ratio == _RATIO_OF_CHATGLM2:
        raise CheckpointError(
            "rope_ratio means one thing in ChatGLM2 and another in later models; "
            "put chatglm2, chatglm3 or glm-4 in _name_or_path in config.json"
        )
    return False
