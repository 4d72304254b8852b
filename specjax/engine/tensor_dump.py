"""Keeps what the target computes at each step, in memory and as files."""

import collections
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from specjax.decode.observer import Observer, tensor_names
from specjax.errors import ConfigError


class TensorDump:
    """For `LLM(dump_tensors=...)`. See docs/guide/debugging.md.

    Args:
        folder: Where each step is written. It must be empty or new. With None, only `latest` is kept.
        names: Keep the tensors whose names have one of these in them. By default, all.
    """

    def __init__(self, folder: str | Path | None = None, names: str | Sequence[str] = ()) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        self._filters = [name.strip().lower() for name in ([names] if isinstance(names, str) else names)]
        self._steps = collections.Counter[tuple[int, ...]]()  # of each device
        self._latest: dict[str, dict[str, np.ndarray]] = {}
        self._lock = threading.Lock()

    @property
    def latest(self) -> dict[str, dict[str, np.ndarray]]:
        """The tensors of the last "prefill" and of the last "round", from the first device."""
        with self._lock:
            return dict(self._latest)

    def _observer(self, num_layers: int) -> Observer:
        known = tensor_names(num_layers)
        for part in self._filters:
            if not part or not any(part in name for name in known):
                listed = ", ".join([*known[:4], "...", *known[2 + num_layers :]])
                raise ConfigError(f"No tensor to dump has {part!r} in its name; they are {listed}")
        if self._folder is not None:
            _make_empty(self._folder)
        chosen = [name for name in known if not self._filters or any(part in name for part in self._filters)]
        return Observer(tuple(chosen), num_layers, self._receive)

    def _receive(
        self, kind: str, ranks: tuple[int, ...], live: Int[np.ndarray, " B"], tensors: dict[str, np.ndarray]
    ) -> None:
        if not live.any():  # as while the engine warms up
            return
        kept = {name: tensor[live > 0] for name, tensor in (tensors | {"live": live}).items()}
        kept = {name: _without_padding(name, tensor, int(live.max())) for name, tensor in kept.items()}
        with self._lock:
            self._steps[ranks] += 1
            step = self._steps[ranks]
            if not any(ranks):
                self._latest[kind] = kept
        if self._folder is None:
            return
        folder = self._folder / f"{step:06}-{kind}"
        if ranks:
            folder /= "-".join(["rank", *map(str, ranks)])
        folder.mkdir(parents=True, exist_ok=True)
        for name, tensor in kept.items():
            np.save(folder / f"{name}.npy", tensor)


def observer_for(dump: object, num_layers: int) -> Observer | None:
    """From `LLM`'s argument. It makes the folder."""
    if dump is None:
        return None
    if not isinstance(dump, str | Path | TensorDump):
        raise ConfigError(f"dump_tensors is a folder or a TensorDump, not {type(dump).__name__}")
    return (dump if isinstance(dump, TensorDump) else TensorDump(dump))._observer(num_layers)


def _without_padding(name: str, tensor: np.ndarray, width: int) -> np.ndarray:
    return tensor if tensor.ndim == 1 or name.startswith("path.") else tensor[:, :width]


def _make_empty(folder: Path) -> None:
    """Only its owner can read a new one, since it will hold the prompts."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_used = any(folder.iterdir())
    except OSError as error:
        raise ConfigError(f"Cannot dump tensors into {folder}: {error.strerror}") from error
    if is_used:
        raise ConfigError(f"{folder} is not empty; dump tensors into a new folder")
