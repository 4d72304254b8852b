"""A transformer whose layers also attend to what its own encoder made of a *source*: a text, or a recording."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.cache.spec import ModelCache
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError, ConfigError, DrafterError
from specjax.model.config import ModelConfig
from specjax.model.encoders.encoder import EncoderLayer, EncoderPass, Inputs, Piece, encode, padded_size
from specjax.model.layers.block import Hidden
from specjax.model.layers.cross import CrossBlock, Source
from specjax.model.layers.plain import PlainConfig
from specjax.model.layers.rope import RopeConfig
from specjax.model.row_media import RowMedia
from specjax.model.transformer import Transformer
from specjax.paged_attention.pages import PAGE_SIZE, pages_for
from specjax.paged_attention.pool import Pool
from specjax.pytree import rebuilt

_MOST_LAYERS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig(ModelConfig):
    """The fields of `ModelConfig` are the decoder's."""

    encoder: PlainConfig
    decoder: PlainConfig
    start_token: int
    forced_token: int | None = None  # that always follows it
    audio_shape: tuple[int, int] | None = None  # the mel bins and frames that the encoder reads, if it reads no text

    def create_norm(self, dtype: DTypeLike, width: int | None = None) -> Any:
        return self.decoder.create_norm(dtype)

    def longest_source(self, context: int) -> int:
        """In the encoder's tokens. A text may be as long as the context."""
        return context if self.audio_shape is None else self.audio_shape[1] // 2

    def _check_windows(self) -> None:
        if any(self.windows):
            raise ConfigError("An encoder-decoder model takes no sliding window")
        super()._check_windows()


def stack_fields(settings: Json, encoder: PlainConfig, decoder: PlainConfig) -> dict[str, Any]:
    """The keywords for `EncoderDecoderConfig` that all families find alike."""
    if max(encoder.num_layers, decoder.num_layers) > _MOST_LAYERS:
        raise CheckpointError(f"config.json has more than {_MOST_LAYERS} layers")
    vocab_size = setting(settings, "vocab_size", int)
    start, forced = settings.get("decoder_start_token_id"), settings.get("forced_bos_token_id")
    start = settings.get("pad_token_id") if start is None else start
    return {
        "model_type": settings["model_type"],
        "vocab_size": vocab_size,
        "hidden_size": decoder.width,
        "intermediate_size": decoder.mlp_width,
        "num_layers": decoder.num_layers,
        "num_heads": decoder.heads,
        "num_kv_heads": decoder.heads,
        "head_dim": decoder.head_dim,
        "norm_eps": decoder.eps,
        "rope": RopeConfig(fraction=0),
        "encoder": encoder,
        "decoder": decoder,
        "start_token": checked_token("decoder_start_token_id", start, vocab_size),
        "forced_token": None if forced is None else checked_token("forced_bos_token_id", forced, vocab_size),
    }


def checked_token(name: str, token: object, vocab_size: int) -> int:
    if type(token) is not int or not 0 <= token < vocab_size:
        raise CheckpointError(f"{name} must be a token id below {vocab_size}, not {token!r:.60}")
    return token


def check_drafts_for(drafter: ModelConfig, target: ModelConfig) -> None:
    """An encoder-decoder draft model is given the very input that the target's encoder reads."""
    if not isinstance(drafter, EncoderDecoderConfig):
        return
    if not isinstance(target, EncoderDecoderConfig):
        raise DrafterError(f"A {drafter.model_type} model has an encoder, and can draft only for a model that has one")
    if drafter.audio_shape != target.audio_shape:
        own, theirs = (f"{each[0]} mel bins" if each else "text" for each in (drafter.audio_shape, target.audio_shape))
        raise DrafterError(f"The drafter's encoder reads {own}, and the target's reads {theirs}; they must be alike")


def text_piece(ids: Sequence[int]) -> Piece:
    tokens = np.zeros(padded_size(len(ids)), np.int32)
    tokens[: len(ids)] = ids
    return Piece({"tokens": tokens, "length": np.int32(len(ids))}, len(ids))


class EncoderDecoder(Transformer, abc.ABC):
    """It is an `Encoder` too. As a `Target` it is the decoder, and can be called once it has a source to read."""

    config: EncoderDecoderConfig
    encoder_taps: tuple[int, ...] = ()
    source_pool: Pool | None = None

    def __init__(self, config: EncoderDecoderConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        encoder = config.encoder
        self.encoder_layers = nnx.List([EncoderLayer(encoder, dtype, rngs) for _ in range(encoder.num_layers)])
        self.encoder_norm = encoder.create_norm(dtype)

    @classmethod
    def create_block(cls, config: EncoderDecoderConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> CrossBlock:
        return CrossBlock(config.decoder, dtype, rngs)

    @abc.abstractmethod
    def begin(self, inputs: Inputs) -> EncoderPass: ...

    def end(self, state: EncoderPass, tapped: Sequence[Array]) -> Float[Array, "S H"]:
        return self.encoder_norm(state.x)[0]

    def blank_inputs(self) -> list[Inputs]:
        if self.config.audio_shape:
            return [{"mel": np.zeros(self.config.audio_shape, np.float32)}]
        sizes = sorted({padded_size(length) for length in range(1, self.config.max_positions + 1)})
        return [text_piece([0] * size).inputs for size in sizes]

    def placed(self, x: Hidden, positions: Int[Array, "B Q"]) -> Hidden:
        """The decoder's embeddings with their positions in them, in a family that has them there."""
        return x

    def distance_bias(self) -> Float[Array, "heads R"] | None:
        """See `Heads`. It is for this device's heads."""
        return None

    def with_sources(self, pool: Pool, media: RowMedia) -> Self:
        """A model over the same arrays, whose rows read these parts of a pool that `write_source` has filled."""
        model = self.with_media(media)
        model.source_pool = nnx.data(pool)
        return model

    def with_source(self, piece: Piece) -> Self:
        """Run the encoder now. Every row of the result reads this one source."""
        encoded = encode(self, piece.inputs)
        pages = pages_for(len(encoded), PAGE_SIZE)
        pool = self.write_source(self.create_pool(pages + 1, PAGE_SIZE), encoded, PAGE_SIZE + jnp.arange(len(encoded)))
        return self.with_sources(pool, RowMedia(1 + jnp.arange(pages)[None], jnp.array([piece.count])))

    def write_source(self, pool: Pool, encoded: Float[Array, "S H"], addresses: Int[Array, " S"]) -> Pool:
        layers: Any = self.layers
        return pool.fill(addresses[None], jnp.stack([layer.source_entries(encoded) for layer in layers])[:, None])

    def run_layers[C: ModelCache](
        self, x: Hidden, positions: Int[Array, "B Q"], cache: C, start: int = 0, stop: int | None = None
    ) -> tuple[list[Hidden], C]:
        if self.source_pool is None or self.media is None:
            raise ConfigError(f"A {self.config.model_type} model needs its encoder's input; run it with LLM")
        source = Source(self.source_pool, self.media.source_view(*x.shape[:2]), self.distance_bias())
        model: Any = rebuilt(self)
        for layer in model.layers:
            layer.source = source
        return Transformer.run_layers(model, x if start else self.placed(x, positions), positions, cache, start, stop)


def readers_in(tree: object) -> list[Any]:
    """The encoder-decoder models."""
    return [each for each in jax.tree.leaves(tree, is_leaf=_is_network) if isinstance(each, EncoderDecoder)]


def reading[T](tree: T, pools: Sequence[Pool], media: RowMedia) -> T:
    """With a pool for each of `readers_in`."""
    remaining = iter(pools)

    def read(part: Any) -> Any:
        return part.with_sources(next(remaining), media) if isinstance(part, EncoderDecoder) else part

    return jax.tree.map(read, tree, is_leaf=_is_network)


def _is_network(part: object) -> bool:
    return isinstance(part, nnx.Module)
