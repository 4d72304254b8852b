"""The parts of Whisper's encoder, which other models that hear have borrowed."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.kernels.alone import activated
from specjax.model.encoders.encoder import layer_names
from specjax.model.encoders.media_encoder import project
from specjax.model.layers.plain import PlainConfig, activation_named
from specjax.model.weight_map import in_full

LAYER = {
    "norm": ("self_attn_layer_norm",),
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.out_proj",),
    "mlp.norm": ("final_layer_norm",),
    "mlp.up": ("fc1",),
    "mlp.down": ("fc2",),
}
_OTHERS = {
    "stem.first": ("conv1",),
    "stem.second": ("conv2",),
    "stem.positions": ("embed_positions.weight",),
    "encoder_norm": ("layer_norm",),
}


class _Convolution(nnx.Module):
    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike) -> None:
        self.weight = nnx.Param(jnp.zeros((outputs, inputs, 3), dtype))
        self.bias = nnx.Param(jnp.zeros(outputs, dtype))

    def __call__(self, x: Float[Array, "S K"], stride: int) -> Float[Array, "S/stride W"]:
        padded = jnp.pad(x, [(1, 1), (0, 0)])
        windows = jnp.stack([padded[tap : tap + len(x) : stride] for tap in range(3)], axis=-1)
        return activated("gelu", project(windows, self.weight[...], self.bias[...]))


class SpeechStem(nnx.Module):
    """From a spectrogram to a token for every two of its frames."""

    def __init__(self, shape: tuple[int, int], width: int, dtype: DTypeLike) -> None:
        bins, frames = shape
        self.first = _Convolution(bins, width, dtype)
        self.second = _Convolution(width, width, dtype)
        self.positions = nnx.Param(jnp.zeros((frames // 2, width), dtype))

    def __call__(self, mel: Float[Array, "bins frames"]) -> Float[Array, "1 S W"]:
        return (self.second(self.first(mel.T, stride=1), stride=2) + self.positions[...])[None]


def stack_config(settings: Json, stack: str, *, post_norm: bool = False) -> PlainConfig:
    """Of the "encoder" or the "decoder", from the keys that Whisper has from BART."""
    width = setting(settings, "d_model", int)
    heads = setting(settings, f"{stack}_attention_heads", int)
    return PlainConfig(
        width=width,
        heads=heads,
        head_dim=width // heads,
        mlp_width=setting(settings, f"{stack}_ffn_dim", int),
        num_layers=setting(settings, f"{stack}_layers", int),
        eps=1e-5,
        activation=activation_named(settings["activation_function"]),
        post_norm=post_norm,
    )


def audio_shape(settings: Json) -> tuple[int, int]:
    return setting(settings, "num_mel_bins", int), 2 * setting(settings, "max_source_positions", int)


def speech_names(prefix: str, num_layers: int) -> dict[str, tuple[str, ...]]:
    return layer_names("encoder_layers", f"{prefix}layers", num_layers, LAYER) | in_full(_OTHERS, "", prefix)


def key_biases(names: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """For `with_zero_biases`: its keys have none, since a softmax would cancel it."""
    stored = (name for sources in names.values() for name in sources)
    return {name: name.replace("k_proj", "v_proj") for name in stored if name.endswith("k_proj.bias")}


def check_extractor(extractor: Any, shape: tuple[int, int]) -> None:
    if (made := (extractor.feature_size, extractor.nb_max_frames)) != shape:
        raise CheckpointError(
            f"preprocessor_config.json makes {made[0]} mel bins of {made[1]} frames, and the encoder reads "
            f"{shape[0]} of {shape[1]}"
        )


def spectrogram(extractor: Any, samples: Float[np.ndarray, " n"]) -> Float[np.ndarray, "bins frames"]:
    """Of at most one window of samples, which silence fills up."""
    return extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="np")["input_features"][0]
