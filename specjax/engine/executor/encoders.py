"""The encoders on the device. A pass is a program for its beginning, one for each layer, and one for its end."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from specjax.engine.executor.dispatch import Flat, program
from specjax.engine.executor.extras import Extras
from specjax.model.encoders.encoder import Encoder, EncoderPass, Inputs
from specjax.model.parallel.mesh import replicate
from specjax.model.target import Target
from specjax.pytree import size_of

_NOWHERE = 2**30  # an address to which nothing is written


@program(donate=())
def _begin(flat: Flat, inputs: Inputs) -> EncoderPass:
    return flat.unflattened().begin(inputs)


@program(donate=())
def _layer(flat: Flat, state: EncoderPass) -> EncoderPass:
    return flat.unflattened()(state)


@program(donate="vectors")
def _write_features(
    flat: Flat, vectors: Float[Array, "N F"], state: EncoderPass, tapped: list[Array], rows: Int[Array, " S"]
) -> tuple[Float[Array, "N F"], Array]:
    """The second result is only there to be waited for."""
    features = flat.unflattened().end(state, tapped)
    return vectors.at[rows[: len(features)], : features.shape[1]].set(features, mode="drop"), features[0, 0]


@dataclasses.dataclass
class _Network:
    whole: Flat
    layers: list[Flat]
    taps: tuple[int, ...]
    blanks: list[Inputs]
    layer_size: int  # in weights
    width: int


class Encoders:
    """One pass is under way at a time."""

    def __init__(self, encoders: Sequence[Encoder], target: Target, mesh: Mesh | None, extras: Extras) -> None:
        """`target` has the shapes of the whole model."""
        self._mesh = mesh
        self._extras = extras
        self._itemsize = target.dtype.itemsize
        self._target_size = max((size_of(target) - size_of((target.embedding, target.head))) // self._itemsize, 1)
        self._networks = [self._network(replicate(mesh, encoder)) for encoder in encoders]
        self._state: EncoderPass | None = None
        self._tapped: list[Array] = []

    def depth(self, network: int) -> int:
        return len(self._networks[network].layers)

    def distinct_layers(self, network: int) -> Sequence[int]:
        """Enough to compile every program. All layers share one, but `end` takes the results of some."""
        return self._networks[network].taps or (0,)

    def blanks(self) -> list[tuple[int, Inputs]]:
        return [(index, inputs) for index, network in enumerate(self._networks) for inputs in network.blanks]

    def begin(self, network: int, inputs: Inputs) -> None:
        self._state = _begin(self._networks[network].whole, dict(inputs))
        self._tapped = []

    def layer_cost(self, network: int) -> int:
        """Of the pass under way, in the tokens of a prefill that take as much arithmetic."""
        assert self._state is not None
        own = self._networks[network]
        size = self._state.x.shape[1]
        return 1 + size * (own.layer_size + 2 * size * own.width) // self._target_size

    def run_layer(self, network: int, layer: int) -> Array:
        """Returns something to wait for, as `end` does."""
        own = self._networks[network]
        state = _layer(own.layers[layer], self._state)
        self._state = state
        if layer in own.taps:
            self._tapped.append(state.x)
        return state.x

    def end(self, network: int, addresses: Int[np.ndarray, " n"]) -> Array:
        """Write the first features to these places in the encoders' cache."""
        assert self._state is not None
        extras = self._extras
        rows = np.full(self._state.x.shape[1], _NOWHERE, np.int32)
        rows[: len(addresses)] = extras.vector_rows + addresses
        whole = self._networks[network].whole
        extras.vectors, done = _write_features(whole, extras.vectors, self._state, self._tapped, rows)
        self._state = None
        self._tapped = []
        return done

    def _network(self, encoder: Encoder) -> _Network:
        layers = encoder.encoder_layers
        return _Network(
            whole=Flat.of(encoder).replace(mesh=self._mesh),
            layers=[Flat.of(layer).replace(mesh=self._mesh) for layer in layers],
            taps=encoder.encoder_taps,
            blanks=encoder.blank_inputs(),
            layer_size=size_of(jax.tree.leaves(layers[0])) // self._itemsize,
            width=layers[0].config.width,
        )
