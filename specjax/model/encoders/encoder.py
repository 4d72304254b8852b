"""What every encoder has: layers in which each token sees all the others, between a beginning and an end of its own.

The engine runs one layer at a time, or a part of one, so that running requests get their turn in between.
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


type Projected = tuple[Float[Array, "H S D"], ...]  # a layer's queries, keys and values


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
        return state.replace(x=self._finish(state.x, self._project(state.x, state.rotation), state, 0))

    def project_part(self, state: EncoderPass, projected: Projected, start: Int[Array, ""], size: int) -> Projected:
        """Fill in those of some tokens. All must be there before any part is finished."""
        x, rotation = jax.tree.map(lambda each: _part(each, start, size), (state.x, state.rotation))
        pairs = zip(projected, self._project(x, rotation), strict=True)
        return tuple(lax.dynamic_update_slice_in_dim(whole, part, start, axis=1) for whole, part in pairs)

    def finish_part(self, state: EncoderPass, projected: Projected, start: Int[Array, ""], size: int) -> EncoderPass:
        """Put the layer's result for some tokens in place of its input, unless they are all padding."""
        queries, keys, values = projected

        def finish(x: Float[Array, "1 Q W"]) -> Float[Array, "1 Q W"]:
            return self._finish(x, (_part(queries, start, size), keys, values), state, start)

        x = lax.cond(start < state.length, finish, lambda x: x, _part(state.x, start, size))
        return state.replace(x=lax.dynamic_update_slice_in_dim(state.x, x, start, axis=1))

    def _project(self, x: Float[Array, "1 Q W"], rotation: Rotation | None) -> Projected:
        fused = self.qkv(self.norm(x), "xla").reshape(1, -1, 3, self.config.heads, self.config.head_dim)
        queries, keys, values = jnp.unstack(fused, axis=2)
        if rotation is not None:
            queries = rotation(queries)
            keys = rotation(keys)
        return tuple(each[0].swapaxes(0, 1) for each in (queries, keys, values))

    def _finish(
        self, x: Float[Array, "1 Q W"], projected: Projected, state: EncoderPass, start: Int[Array, ""] | int
    ) -> Float[Array, "1 Q W"]:
        config = self.config
        mixed = _attend(projected, state, start, score_scale(config.scale, config.head_dim))
        x = self.out(mixed.reshape(1, len(mixed), -1), "xla", residual=self.norm(x) if config.post_norm else x)
        return self.mlp(x, "xla")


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


def _part(x: Float[Array, "_ S ..."], start: Int[Array, ""], size: int) -> Float[Array, "_ Q ..."]:
    return lax.dynamic_slice_in_dim(x, start, size, axis=1)


def _attend(
    projected: Projected, state: EncoderPass, start: Int[Array, ""] | int, scale: float
) -> Float[Array, "Q H D"]:
    """The queries are those of the tokens from `start` on."""
    queries, keys, values = projected
    queries = queries.swapaxes(0, 1)
    size = keys.shape[1]
    places = jnp.arange(size)
    options: dict[str, Any] = {"precision": lax.Precision.HIGHEST, "preferred_element_type": jnp.float32}

    def some(part: tuple[Float[Array, "Q H D"], Int[Array, " Q"]]) -> Float[Array, "Q H D"]:
        own, own_places = part
        scores = jnp.einsum("hqd,hsd->hqs", own.swapaxes(0, 1), keys, **options) * scale
        if state.bias is not None:
            scores += state.bias[:, places - own_places[:, None] + size - 1]
        weights = jax.nn.softmax(jnp.where(places < state.length, scores, -jnp.inf)).astype(values.dtype)
        return jnp.einsum("hqs,hsd->hqd", weights, values, **options).swapaxes(0, 1).astype(values.dtype)

    count = len(queries)
    parts = next(each for each in range(-(-count * size // SCORES_AT_ONCE), count + 1) if count % each == 0)
    in_parts = queries.reshape(parts, -1, *queries.shape[1:]), start + jnp.arange(count).reshape(parts, -1)
    return lax.map(some, in_parts).reshape(queries.shape)
