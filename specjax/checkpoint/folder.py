"""Opening a checkpoint, wherever it is and however its tensors are stored."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from jax.typing import DTypeLike

from specjax.checkpoint import files, hub
from specjax.checkpoint.formats.converted import open_converted
from specjax.checkpoint.formats.safetensors_file import open_safetensors
from specjax.checkpoint.formats.torch_file import open_torch_file
from specjax.checkpoint.quantized.config import with_modelopt_quantization
from specjax.checkpoint.tensor import FLOATS, Tensor, float_dtype
from specjax.errors import CheckpointError
from specjax.paths import expand


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    name: str  # what the user called it, for messages
    folder: Path
    config: dict[str, Any] = dataclasses.field(repr=False)
    generation_config: dict[str, Any] = dataclasses.field(repr=False)
    tensors: Mapping[str, Tensor] = dataclasses.field(repr=False)
    on_hub: hub.Snapshot | None = None  # set while its weights are still to be fetched, and `tensors` is empty

    def with_weights(self) -> Self:
        if self.on_hub is None:
            return self
        self.on_hub.fetch_weights()
        return dataclasses.replace(self, tensors=_open_tensors(self.folder), on_hub=None)

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """For code that reads its settings, and does not know where they came from."""
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"{self.name}: {error}") from None


def open_checkpoint(source: str | Path, *, revision: str | None = None) -> Checkpoint:
    """Open a hub id, a Hugging Face folder or a converted folder. Checksums are compared, but no tensor is kept."""
    return find_checkpoint(source, revision).with_weights()


def find_checkpoint(source: str | Path, revision: str | None = None) -> Checkpoint:
    """The same, except that weights on the hub stay there until `with_weights`, so that it can be refused first."""
    folder = local_folder(source, revision)
    if folder is not None:
        return _read_settings(source, folder, _open_tensors(folder))
    snapshot = hub.fetch_settings(str(source), revision)
    return dataclasses.replace(_read_settings(source, snapshot.folder, {}), on_hub=snapshot)


def _read_settings(source: str | Path, folder: Path, tensors: Mapping[str, Tensor]) -> Checkpoint:
    generation = folder / files.GENERATION_CONFIG
    config = files.read_json(folder / files.CONFIG)
    if (version := config.get(files.FORMAT_KEY, files.FORMAT)) != files.FORMAT:
        raise CheckpointError(f"{source} has format {version!r}, and this specjax reads {files.FORMAT}; upgrade it")
    return Checkpoint(
        name=str(source),
        folder=folder,
        config=with_modelopt_quantization(config, folder),
        generation_config=files.read_json(generation) if generation.exists() else {},
        tensors=tensors,
    )


def stored_dtype(checkpoint: Checkpoint) -> np.dtype:
    """The dtype of most of the weights. The tensors decide, because the one in config.json is often stale."""
    counts = collections.Counter[np.dtype]()
    for tensor in checkpoint.tensors.values():
        if tensor.dtype in FLOATS:
            counts[tensor.dtype] += math.prod(tensor.shape)
    if not counts:
        raise CheckpointError(f"{checkpoint.name} has no float32, bfloat16 or float16 weights")
    return max(counts, key=counts.__getitem__)


def chosen_dtype(checkpoint: Checkpoint, dtype: DTypeLike | None) -> np.dtype:
    return stored_dtype(checkpoint) if dtype is None else float_dtype(dtype)


def local_folder(source: str | Path, revision: str | None = None) -> Path | None:
    """None for what can only be a hub id."""
    path = expand(source)
    if source and path.is_dir():
        if revision is not None:
            raise CheckpointError(f"{source} is a folder, and a revision is for a hub id; leave the revision out")
        return path.absolute()
    if path.is_file():
        files.refuse_impostor(path)
        raise CheckpointError(f"{source} is a file; pass the folder that holds the weights and {files.CONFIG}")
    if isinstance(source, Path) or source.startswith(("/", ".", "~")):
        raise CheckpointError(f"there is no folder {source}")
    return None


def _open_tensors(folder: Path) -> dict[str, Tensor]:
    with files.reading(folder):
        present = [path.name for path in folder.iterdir()]
    if files.MANIFEST in present:
        return open_converted(folder)
    weights = folder / files.choose_weights(folder, present)
    if not weights.name.endswith(files.INDEX_SUFFIX):
        return open_file(weights)
    index = files.read_index(weights)
    shards = {shard: open_file(folder / shard) for shard in sorted(set(index.values()))}
    for name, shard in index.items():
        if name not in shards[shard]:
            raise CheckpointError(f"{folder / shard} lacks {name!r}, which {weights.name} says it holds")
    # Tensors that the index leaves out are listed too, so that they cannot go unused in silence.
    unlisted = {name: tensor for tensors in shards.values() for name, tensor in tensors.items()}
    return unlisted | {name: shards[shard][name] for name, shard in index.items()}


def open_file(path: Path) -> dict[str, Tensor]:
    files.refuse_impostor(path)
    return open_safetensors(path) if path.suffix == ".safetensors" else open_torch_file(path)
