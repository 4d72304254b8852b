"""Hands each step's tensors to the host. A program that has no observer has none of this."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Float, Int

from specjax.decode.tree import Path, Tree
from specjax.kernels.choice import Backend
from specjax.model.target import FINAL_STATE, Target

# Given "prefill" or "round", the device's place on each axis of its mesh, each row's count of tokens, and the tensors.
type Receiver = Callable[[str, tuple[int, ...], Int[np.ndarray, " B"], dict[str, np.ndarray]], None]

_OF_A_ROUND = ("tree.parents", "path.nodes", "path.tokens", "path.length")


def tensor_names(num_layers: int) -> list[str]:
    return ["tokens", "positions", *_taps_by_name(num_layers), "logits", *_OF_A_ROUND]


@dataclasses.dataclass(frozen=True)
class Observer:
    names: tuple[str, ...]  # among `tensor_names`
    num_layers: int
    receive: Receiver

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's pass must take these after any others."""
        return tuple(self._tapped.values())

    def prefill(
        self,
        target: Target,
        backend: Backend,
        tokens: Int[Array, "B Q"],
        positions: Int[Array, "B Q"],
        live: Int[Array, " B"],
        taps: Float[Array, "B Q taps H"],
    ) -> None:
        self._send("prefill", live, {"tokens": tokens, "positions": positions} | self._states(target, backend, taps))

    def round(
        self,
        target: Target,
        backend: Backend,
        tree: Tree,
        start: Int[Array, " B"],
        live: Int[Array, " B"],
        path: Path,
        taps: Float[Array, "B N taps H"],
    ) -> None:
        inputs = {"tokens": tree.tokens, "positions": start[:, None] + tree.depths()}
        choices = dict(zip(_OF_A_ROUND, (tree.parents, path.nodes, path.tokens, path.length), strict=True))
        self._send("round", live, inputs | self._states(target, backend, taps) | choices)

    @property
    def _tapped(self) -> dict[str, int]:
        return {name: tap for name, tap in _taps_by_name(self.num_layers).items() if name in (*self.names, "final")}

    def _states(self, target: Target, backend: Backend, taps: Float[Array, "B Q taps H"]) -> dict[str, Array]:
        """Prefill has no logits of its own, and a round's may be spread over devices. So they are made again."""
        states = dict(zip(self._tapped, jnp.unstack(taps[:, :, -len(self.taps) :], axis=2), strict=True))
        wide = {name: state.astype(jnp.float32) for name, state in states.items()}  # .npy has no bfloat16
        return wide | {"logits": target.logits(states["final"], backend)}

    def _send(self, kind: str, live: Int[Array, " B"], tensors: dict[str, Array]) -> None:
        ranks = [jax.lax.axis_index(axis) for axis in jax.sharding.get_abstract_mesh().manual_axes]

        def receive(ranks: list[Array], live: Array, tensors: dict[str, Array]) -> None:
            copies = {name: np.array(tensors[name]) for name in self.names if name in tensors}
            self.receive(kind, tuple(int(np.asarray(rank)) for rank in ranks), np.array(live), copies)

        io_callback(receive, None, ranks, live, {name: tensors[name] for name in self.names if name in tensors})


def _taps_by_name(num_layers: int) -> dict[str, int]:
    return {"embedding": 0, **{f"layer.{index:03}": index + 1 for index in range(num_layers)}, "final": FINAL_STATE}
