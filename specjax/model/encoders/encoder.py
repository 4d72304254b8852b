"""What every encoder has: layers in which each token sees all the others, between a beginning and an end of its own.

The engine runs one layer at a time, so that running requests get their turn in between.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.plain import PlainConfig, PlainMLP
from specjax.model.layers.rope import Rotation
from specjax.model.weight_map import Names, in_full
from specjax.paged_attention.heads import score_scale
from specjax.pytree import Struct

type Inputs = Mapping[str, Any]  # arrays, whose shapes choose the compiled programs

SCORES_AT_ONCE = 2**20  # of each head; those of a large image would otherwise take many gigabytes
_LEAST_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Piece:
    """What an encoder takes in one pass: a tile of an image, a recording or a text."""

    inputs: Inputs
    count: int  # of the features that it gives, the first this many are real


class EncoderPass(Struct):
    x: Float[Array, "1 S W"]
    length: Int[Array, ""]  # the tokens from here on are padding, which none attends to
    rotation: Rotation | None = None
    bias: Float[Array, "heads 2*S-1"] | None = None  # of a score, by the key's index less the query's, plus S - 1


class EncoderLayer(nnx.Module):
    """Every device has all of it, as it runs once for a prompt and not for each token."""

    def __init__(self, config: PlainConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        heads = Part("heads", config.heads, config.head_dim)
        self.config = config
        self.norm = config.create_norm(dtype)
        self.qkv = Linear(config.width, [heads] * 3, dtype, rngs, split="replicated", bias=config.biases)
        self.out = Linear(heads.size, config.width, dtype, rngs, split="replicated", bias=config.biases)
        self.mlp = PlainMLP(config, dtype, rngs, split=False)

    def __call__(self, state: EncoderPass) -> EncoderPass:
        config = self.config
        normed = self.norm(state.x)
        fused = self.qkv(normed, "xla").reshape(1, -1, 3, config.heads, config.head_dim)
        queries, keys, values = jnp.unstack(fused, axis=2)
        if state.rotation is not None:
            queries = state.rotation(queries)
            keys = state.rotation(keys)
        mixed = _attend(queries[0], keys[0], values[0], state, score_scale(config.scale, config.head_dim))
        x = self.out(mixed.reshape(1, len(mixed), -1), "xla", residual=normed if config.post_norm else state.x)
        return state.replace(x=self.mlp(x, "xla"))


class Encoder(Protocol):
    @property
    def encoder_layers(self) -> Sequence[EncoderLayer]: ...

    @property
    def encoder_taps(self) -> tuple[int, ...]:
        """The layers whose results `end` takes as well."""

    def begin(self, inputs: Inputs) -> EncoderPass: ...

    def end(self, state: EncoderPass, tapped: Sequence[Float[Array, "1 S W"]]) -> Float[Array, "N F"]: ...

    def blank_inputs(self) -> list[Inputs]:
        """One of each size that is compiled ahead."""


def encode(encoder: Encoder, inputs: Inputs) -> Float[Array, "N F"]:
    """A whole pass at once."""
    state = encoder.begin(inputs)
    tapped = []
    for index, layer in enumerate(encoder.encoder_layers):
        state = layer(state)
        if index in encoder.encoder_taps:
            tapped.append(state.x)
    return encoder.end(state, tapped)


def padded_size(length: int) -> int:
    return max(1 << (length - 1).bit_length(), _LEAST_SIZE)


def layer_names(path: str, prefix: str, count: int, layer: Names) -> dict[str, tuple[str, ...]]:
    """For a list of layers at `path`, stored under `prefix`."""
    each = (in_full(layer, f"{path}.{index}.", f"{prefix}.{index}.") for index in range(count))
    return {variable: sources for names in each for variable, sources in names.items()}


def _attend(
    queries: Float[Array, "S H D"],
    keys: Float[Array, "S H D"],
    values: Float[Array, "S H D"],
    state: EncoderPass,
    scale: float,
) -> Float[Array, "S H D"]:
    size = len(keys)
    places = jnp.arange(size)
    keys = keys.swapaxes(0, 1)
    values = values.swapaxes(0, 1)
    options: dict[str, Any] = {"precision": lax.Precision.HIGHEST, "preferred_element_type": jnp.float32}

    def some(part: tuple[Float[Array, "Q H D"], Int[Array, " Q"]]) -> Float[Array, "Q H D"]:
        own, own_places = part
        scores = jnp.einsum("hqd,hsd->hqs", own.swapaxes(0, 1), keys, **options) * scale
        if state.bias is not None:
            scores += state.bias[:, places - own_places[:, None] + size - 1]
        weights = jax.nn.softmax(jnp.where(places < state.length, scores, -jnp.inf)).astype(values.dtype)
        return jnp.einsum("hqs,hsd->hqd", weights, values, **options).swapaxes(0, 1).astype(values.dtype)

    parts = next(count for count in range(-(-size * size // SCORES_AT_ONCE), size + 1) if size % count == 0)
    in_parts = queries.reshape(parts, -1, *queries.shape[1:]), places.reshape(parts, -1)
    return lax.map(some, in_parts).reshape(queries.shape)
