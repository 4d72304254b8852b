"""The checksums in converted folders and in trained drafters."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from specjax.checkpoint import files
from specjax.checkpoint.tensor import Tensor
from specjax.checksums import file_checksum, stream_checksum
from specjax.errors import CheckpointError

# In the metadata of a safetensors file, which is lost with the values when another library saves new ones.
TENSORS_KEY = "specjax_crc32"
# People edit these, to turn YaRN on or to add an EOS id. They are parsed strictly, so lost bytes do not pass.
_SETTINGS = (files.CONFIG, files.GENERATION_CONFIG, "tokenizer_config.json")
_READERS = 8

_log = logging.getLogger("specjax")


def folder_checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """zlib releases the interpreter's lock, so files are summed side by side."""

    def one(name: str) -> tuple[str, str]:
        with files.reading(folder / name):
            return name, file_checksum(folder / name)

    with ThreadPoolExecutor(_READERS) as threads:
        return dict(threads.map(one, names))


def check_folder(folder: Path, written: Mapping[str, str]) -> None:
    for name in written:
        for part in name.split("/"):
            files.check_file_name(part, folder / files.MANIFEST)
        if not (folder / name).is_file():
            raise CheckpointError(f"{folder / name} is missing; copy or convert the checkpoint again")
    for name, found in folder_checksums(folder, written).items():
        if found == written[name]:
            continue
        if name in _SETTINGS:
            files.read_json(folder / name)
            _log.warning("%s has changed since it was converted, and is used as it is now.", folder / name)
            continue
        is_weights = name.startswith(files.PART_PREFIX)
        advice = "" if is_weights else f'. To keep an edit, remove its line from "crc32" in {files.MANIFEST}'
        raise CheckpointError(
            f"{folder / name} does not match its checksum, so it is damaged; "
            f"copy or convert the checkpoint again{advice}"
        )


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Of each tensor's name, shape, dtype and bytes, in the order of the names."""

    def blocks() -> Iterator[bytes]:
        for name, tensor in sorted(tensors.items()):
            yield json.dumps([name, tensor.shape, tensor.dtype.name]).encode()
            for rows in tensor.blocks():
                yield np.asarray(tensor.read_rows(rows)).tobytes()

    return stream_checksum(blocks())


def check_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    if TENSORS_KEY in metadata and metadata[TENSORS_KEY] != tensors_checksum(tensors):
        raise CheckpointError(f"{path} does not match its checksum, so it is damaged; download or copy it again")
