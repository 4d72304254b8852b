"""The encoders on the device. A pass is a program for its beginning, one for each layer, and one for its end.

A layer that would hold up streams for longer than a chunk of the prefill runs in steps, over parts of its tokens: first
each part is projected, and then each attends to all.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.decode.state import Speculator
from specjax.engine.executor.dispatch import Flat, program
from specjax.engine.executor.extras import Extras
from specjax.kernels.device import device_profile
from specjax.model.adapters.lora import Adapters
from specjax.model.encoder_decoder import readers_in
from specjax.model.encoders.encoder import Encoder, EncoderPass, Inputs, Projected
from specjax.model.parallel.mesh import mesh_of, replicate
from specjax.model.target import Target
from specjax.paged_attention.pages import PAGE_SIZE, SPARE_PAGE
from specjax.paged_attention.pool import Pool
from specjax.pytree import size_of

_NOWHERE = 2**30  # a row of the vectors to which nothing is written
_LEAST_PART = 64  # tokens


@program(donate=())
def _begin(flat: Flat, inputs: Inputs) -> EncoderPass:
    return flat.unflattened().begin(inputs)


@program(donate=())
def _layer(flat: Flat, state: EncoderPass, adapter: Int[Array, " 1"]) -> EncoderPass:
    return _adapted(flat, adapter)(state)


@program(donate=())
def _no_projections(flat: Flat, state: EncoderPass) -> Projected:
    config = flat.unflattened().config
    return tuple(jnp.zeros((config.heads, state.x.shape[1], config.head_dim), state.x.dtype) for _ in range(3))


@program("size", donate="projected")
def _project_part(
    flat: Flat, state: EncoderPass, projected: Projected, adapter: Int[Array, " 1"], start: Int[Array, ""], size: int
) -> tuple[Projected, Array]:
    """As in the programs below, the second result is only there to be waited for."""
    projected = _adapted(flat, adapter).project_part(state, projected, start, size)
    return projected, projected[0][0, 0]


@program("size")
def _finish_part(
    flat: Flat, state: EncoderPass, projected: Projected, adapter: Int[Array, " 1"], start: Int[Array, ""], size: int
) -> tuple[EncoderPass, Array]:
    state = _adapted(flat, adapter).finish_part(state, projected, start, size)
    return state, state.x[0, 0]


@program(donate=())
def _copy(flat: Flat, x: Array) -> Array:
    return jnp.copy(x)


@program(donate="vectors")
def _write_features(
    flat: Flat, vectors: Float[Array, "N F"], state: EncoderPass, tapped: list[Array], rows: Int[Array, " S"]
) -> tuple[Float[Array, "N F"], Array]:
    features = flat.unflattened().end(state, tapped)
    return vectors.at[rows[: len(features)], : features.shape[1]].set(features, mode="drop"), features[0, 0]


@program(donate="pool")
def _write_source(
    flat: Flat, pool: Pool, state: EncoderPass, addresses: Int[Array, " S"], adapter: Int[Array, " 1"]
) -> tuple[Pool, Array]:
    model = _adapted(flat, adapter)
    encoded = model.end(state, ())
    return model.write_source(pool, encoded, addresses), encoded[0, 0]


def _adapted(flat: Flat, adapter: Int[Array, " 1"]) -> Any:
    return flat.adapters.apply(flat.unflattened(), adapter) if flat.adapters else flat.unflattened()


def _can_halve(size: int) -> bool:
    return size % 2 == 0 and size >= 2 * _LEAST_PART


@dataclasses.dataclass
class _Network:
    whole: Flat
    layers: list[Flat]
    taps: tuple[int, ...]
    blanks: list[Inputs]
    layer_size: int  # in weights
    width: int


class Encoders:
    """They are a model's media encoders, or else an encoder-decoder target and then its draft model.

    One pass is under way at a time.
    """

    def __init__(self, media_encoders: Sequence[Encoder], whole: Target, extras: Extras) -> None:
        """`whole` has the target's shapes before it was split."""
        self._media_encoders = media_encoders
        self._extras = extras
        self._itemsize = whole.dtype.itemsize
        layers = size_of(whole) - size_of((whole.embedding, whole.head, getattr(whole, "encoder_layers", None)))
        self._target_size = max(layers // self._itemsize, 1)
        self.most_cost = device_profile().prefill_between_bursts  # of a step, as `step_cost` counts
        self._state: EncoderPass | None = None
        self._parts = 1
        self._projected: Projected = ()
        self._tapped: list[Array] = []

    def use(self, speculator: Speculator) -> None:
        self._mesh = mesh_of(speculator)
        self._media_encoders = replicate(self._mesh, self._media_encoders)
        self._networks = [self._network(each) for each in self._media_encoders or readers_in(speculator)]

    def networks_for(self, encoder: int) -> Sequence[int]:
        """Those that an item for this encoder has to pass."""
        return [encoder] if self._media_encoders else range(len(self._networks))

    def depth(self, network: int) -> int:
        return len(self._networks[network].layers)

    def distinct_layers(self, network: int) -> Sequence[int]:
        """Enough to compile every program. All layers share one, but `end` takes the results of some."""
        return self._networks[network].taps or (0,)

    def blanks(self) -> list[tuple[int, Inputs]]:
        return [(index, inputs) for index, network in enumerate(self._networks) for inputs in network.blanks]

    def begin(self, network: int, inputs: Inputs) -> None:
        own = self._networks[network]
        self._state = state = _begin(own.whole, dict(inputs))
        self._tapped = []
        self._parts = 1
        size = state.x.shape[1]
        while self._cost(own, size) > self.most_cost * self._parts and _can_halve(size // self._parts):
            self._parts *= 2
        self._projected = _no_projections(own.layers[0], state) if self._parts > 1 else ()

    @property
    def steps(self) -> int:
        """In each layer of the pass under way."""
        return 1 if self._parts == 1 else 2 * self._parts

    def step_cost(self, network: int, step: int) -> int:
        """In the tokens of a prefill that take as much arithmetic."""
        assert self._state is not None
        own = self._networks[network]
        size = self._state.x.shape[1]
        if self._parts == 1:
            return self._cost(own, size)
        projecting = size * 3 * own.width**2 // self._target_size
        return 1 + (projecting if step < self._parts else self._cost(own, size) - projecting) // self._parts

    def run_layer(self, network: int, layer: int, step: int, adapter: int) -> Array:
        """Returns something to wait for, as `end` does."""
        own = self._networks[network]
        flat = own.layers[layer].replace(adapters=self._adapters(network, f"encoder_layers.{layer}."))
        state = self._state
        assert state is not None
        slot = np.array([adapter], np.int32)
        size = state.x.shape[1] // self._parts
        part = self._projected, slot, np.int32(step % self._parts * size), size
        if self._parts == 1:
            state = _layer(flat, state, slot)
            done = state.x
        elif step < self._parts:
            self._projected, done = _project_part(flat, state, *part)
        else:
            state, done = _finish_part(flat, state, *part)
        self._state = state
        if layer in own.taps and step == self.steps - 1:
            self._tapped.append(state.x if self._parts == 1 else _copy(flat, state.x))  # parts are written in place
        return done

    def end(self, network: int, addresses: Int[np.ndarray, " n"], adapter: int) -> Array:
        """Write the first results to these places in the encoders' cache."""
        state, self._state = self._state, None
        tapped, self._tapped = self._tapped, []
        self._projected = ()
        assert state is not None
        extras = self._extras
        whole = self._networks[network].whole.replace(adapters=self._adapters(network, ""))

        def padded(places: np.ndarray, unused: int) -> np.ndarray:
            return np.pad(places.astype(np.int32), (0, state.x.shape[1] - len(places)), constant_values=unused)

        if self._media_encoders:
            rows = padded(extras.vector_rows + addresses, _NOWHERE)
            extras.vectors, done = _write_features(whole, extras.vectors, state, tapped, rows)
        else:
            arguments = state, padded(addresses, SPARE_PAGE * PAGE_SIZE), np.array([adapter], np.int32)
            extras.source_pools[network], done = _write_source(whole, extras.source_pools[network], *arguments)
        return done

    def _cost(self, network: _Network, size: int) -> int:
        return 1 + size * (network.layer_size + 2 * size * network.width) // self._target_size

    def _adapters(self, network: int, prefix: str) -> Adapters | None:
        """Only the target's own encoder has any."""
        adapters = self._extras.adapters
        return None if adapters is None or network or self._media_encoders else adapters.under(prefix)

    def _network(self, encoder: Encoder) -> _Network:
        layers = encoder.encoder_layers
        return _Network(
            whole=Flat.of(encoder).replace(mesh=self._mesh),
            layers=[Flat.of(layer).replace(mesh=self._mesh) for layer in layers],
            taps=encoder.encoder_taps,
            blanks=encoder.blank_inputs(),
            layer_size=size_of(layers[0]) // self._itemsize,
            width=layers[0].config.width,
        )
