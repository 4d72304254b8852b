"""An encoder whose features take the place of tokens in a prompt. It is a network of its own, beside the target."""

import abc
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from specjax.checkpoint.settings import Json, setting
from specjax.checkpoint.tensor import Tensor
from specjax.errors import CheckpointError
from specjax.model.encoders.encoder import EncoderLayer, EncoderPass, Inputs, Piece
from specjax.model.layers.plain import PlainConfig
from specjax.model.weight_map import Names

type Modality = Literal["image", "audio"]

FEATURE = -1  # a feature's place among token ids


@dataclasses.dataclass(frozen=True)
class Prepared:
    """One image or recording."""

    pieces: Sequence[Piece]
    parts: Sequence[str | Sequence[int]]  # what its placeholder becomes: text, and ids among which are its features
    grid: tuple[int, int] | None = None  # the rows and columns of its features, for mRoPE


class MediaEncoder(nnx.Module, abc.ABC):
    """An `Encoder`. Its constructor takes the whole config.json, transformers' processor, a dtype and `rngs`."""

    modality: ClassVar[Modality]
    section: ClassVar[str]  # the key of config.json that describes it
    processor_class: ClassVar[str]  # in transformers

    placeholder: int  # the token that a chat template writes for one input
    feature_width: int  # a multiple of the target's, if some are added to its first layers
    attends_both_ways = False  # whether, in the decoder, each feature of a piece sees all of them
    rope_sections: tuple[int, ...] | None = None  # of mRoPE; see `RowMedia`
    encoder_taps: tuple[int, ...] = ()

    def __init__(self, config: PlainConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.encoder_layers = nnx.List([EncoderLayer(config, dtype, rngs) for _ in range(config.num_layers)])

    @abc.abstractmethod
    def names(self, tensors: Collection[str]) -> Names:
        """Where a checkpoint with these tensors keeps its variables."""

    def most_tokens(self, features: int) -> int:
        """That one pass may have, for a prompt with this many features. 0 if passes have one modest size."""
        return 0

    def completed(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """With any that `names` lists, and that a checkpoint leaves out."""
        return tensors

    @abc.abstractmethod
    def prepare(self, processor: Any, decoded: Any) -> Prepared:
        """On the host, for an RGB image, or for mono samples at the processor's rate."""

    @abc.abstractmethod
    def begin(self, inputs: Inputs) -> EncoderPass: ...

    @abc.abstractmethod
    def end(self, state: EncoderPass, tapped: Sequence[Float[Array, "1 S W"]]) -> Float[Array, "N F"]: ...

    @abc.abstractmethod
    def blank_inputs(self) -> list[Inputs]: ...


@dataclasses.dataclass(frozen=True)
class PixelScale:
    """Pixels wait and travel as bytes, which take a quarter of the room, and are scaled on the device."""

    factor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, processor: Any) -> "PixelScale":
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        by_channel = (tuple(np.broadcast_to(each, 3).tolist()) for each in (mean, std))
        return cls(processor.rescale_factor if processor.do_rescale else 1, *by_channel)

    def __call__(self, patches: UInt8[Array, "S 3 P"]) -> Float[Array, "S 3 P"]:
        mean = jnp.array(self.mean, jnp.float32)[:, None]
        std = jnp.array(self.std, jnp.float32)[:, None]
        return (patches.astype(jnp.float32) * self.factor - mean) / std


def resized(processor: Any, image: Any, **options: Any) -> Any:
    """All that transformers' image processor does but for `PixelScale`."""
    return processor([image], do_rescale=False, do_normalize=False, return_tensors="np", **options)


def project(x: Float[Array, "S ..."], weight: Float[Array, "W ..."], bias: Float[Array, " W"]) -> Float[Array, "S W"]:
    """A convolution, of windows that have been cut out already."""
    flat = x.reshape(len(x), -1).astype(weight.dtype)
    return jnp.dot(flat, weight.reshape(len(weight), -1).T, precision=lax.Precision.HIGHEST) + bias


def section_of(raw: Json, key: str, defaults: Json) -> Json:
    return {**defaults, **{name: value for name, value in setting(raw, key, dict).items() if value is not None}}


def token_id(raw: Json, name: str, default: int) -> int:
    """Configs have it as `NAME_id` or as `NAME_index`."""
    found = next((raw[key] for key in (f"{name}_id", f"{name}_index") if raw.get(key) is not None), default)
    if type(found) is not int or found < 0:
        raise CheckpointError(f"{name}_id in config.json must be a token id, not {found!r:.60}")
    return found


def prefix_in(tensors: Collection[str], *prefixes: str) -> str:
    """The first under which the checkpoint has tensors."""
    return next((each for each in prefixes if any(name.startswith(each) for name in tensors)), prefixes[0])
