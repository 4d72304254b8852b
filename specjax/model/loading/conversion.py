"""Converting any checkpoint that specjax can load into a converted folder."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from specjax.atomic import remove_abandoned, scratch_folder
from specjax.checkpoint import files
from specjax.checkpoint.folder import Checkpoint, find_checkpoint
from specjax.checkpoint.formats.converted import is_untouched, write_converted
from specjax.checkpoint.progress import byte_progress
from specjax.checkpoint.quantized.tensor import QuantizedTensor
from specjax.checkpoint.tensor import FLOATS, Tensor, float_dtype
from specjax.errors import CheckpointError, brief
from specjax.kernels.matmul.rounding import scheme_named
from specjax.model.loading.kinds import head_kind, loadable_tensors, target_layout
from specjax.model.loading.screening import screen
from specjax.paths import expand


def convert(
    source: str | Path,
    out: str | Path,
    dtype: DTypeLike | None = None,
    *,
    quantization: str | None = None,
    quantize_embeddings: bool = False,
    revision: str | None = None,
    progress: bool = False,
) -> Path:
    """Write `source` to the folder `out`, whole or not at all, with its weights in `dtype` or else as they are.

    The keywords are as for `load_model`. `out` must be new, empty, or an earlier conversion that
    nobody has changed. Returns its absolute path.
    """
    scheme = None if quantization is None else scheme_named(quantization)
    chosen = None if dtype is None else float_dtype(dtype)
    out = Path(os.path.realpath(expand(out)))
    _refuse_occupied(out)
    checkpoint = find_checkpoint(source, revision)
    if checkpoint.on_hub:
        screen(checkpoint)
    checkpoint = checkpoint.with_weights()
    if checkpoint.folder.resolve() == out:
        raise CheckpointError(f"{out} is the source itself; choose another folder to write to")
    tensors = dict(loadable_tensors(checkpoint, scheme, embeddings=quantize_embeddings))
    if chosen is not None:
        kept = set() if head_kind(checkpoint) else target_layout(checkpoint, None, None).float32_tensors()
        tensors |= {name: _cast(tensor, chosen) for name, tensor in tensors.items() if name not in kept}
    size = sum(tensor.nbytes for tensor in tensors.values())
    try:
        with _staged(out) as folder:
            if (free := shutil.disk_usage(folder).free) < size:
                raise CheckpointError(f"{out} needs {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free")
            _copy_settings(checkpoint, folder)
            with byte_progress("Converting", size, show=progress) as advance:
                write_converted(folder, tensors, advance)
    except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError
        raise CheckpointError(f"cannot write {out}: {brief(error)}") from error
    return out


def _cast(tensor: Tensor, dtype: np.dtype) -> Tensor:
    if tensor.dtype not in FLOATS:
        return tensor
    if isinstance(tensor, QuantizedTensor):
        return dataclasses.replace(tensor, dtype=dtype)
    return Tensor(tensor.shape, dtype, lambda rows: tensor.read_rows(rows).astype(dtype, copy=False))


def _copy_settings(checkpoint: Checkpoint, folder: Path) -> None:
    for name in (*files.SIDE_FILES, *files.extra_templates(checkpoint.folder)):
        if (path := checkpoint.folder / name).exists():
            files.refuse_impostor(path)
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def _refuse_occupied(out: Path) -> None:
    try:
        occupied = out.exists() and (not out.is_dir() or (any(out.iterdir()) and not is_untouched(out)))
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {brief(error)}") from error
    if occupied:
        raise CheckpointError(f"{out} exists and is not as specjax wrote it; choose a new or empty folder")
    if out.is_mount():
        raise CheckpointError(f"{out} is a mount point, which cannot be replaced in one step; choose a folder in it")


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` if the block succeeds. It lies beside `out`, since a rename cannot cross disks."""
    remove_abandoned(out.parent)
    with scratch_folder(out.parent) as scratch:
        new = scratch / "new"
        old = scratch / "old"
        new.mkdir()
        yield new
        _refuse_occupied(out)  # again, as minutes may have passed
        try:
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            if old.exists() and not out.exists():
                old.rename(out)
