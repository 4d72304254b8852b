"""The converted folder: the source's tensors under their own names, in Orbax checkpoints listed by a manifest.

Orbax saves a whole tree at once. Dividing the tensors among parts is what bounds the memory that writing takes.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from specjax.checkpoint import files
from specjax.checkpoint.formats.orbax_part import open_part, write_part
from specjax.checkpoint.integrity import check_folder, folder_checksums
from specjax.checkpoint.quantized.converted import entry_of, from_pieces, to_pieces
from specjax.checkpoint.quantized.tensor import QuantizedTensor
from specjax.checkpoint.tensor import Tensor
from specjax.errors import CheckpointError

# Version 2 adds quantized matrices, and version 3 more schemes. A folder gets the lowest version that holds it, which
# the most releases read. Any may list checksums, which the first releases neither wrote nor need.
_FORMAT_VERSIONS = (1, 2, 3)
_SCHEMES_OF_VERSION_2 = ("int8", "fp8", "int4")
_PART_BYTES = 128 << 20


def open_converted(folder: Path) -> dict[str, Tensor]:
    path = folder / files.MANIFEST
    manifest = files.read_json(path)
    if (version := manifest.get("format_version")) not in _FORMAT_VERSIONS:
        raise CheckpointError(
            f"{folder} has format version {version!r}, and this specjax reads versions 1 to 3; "
            "upgrade specjax, or convert the source again"
        )
    tensors: dict[str, Tensor] = {}
    with files.reading(path):
        check_folder(folder, manifest.get("crc32", {}))
        for part in manifest["parts"]:
            files.check_file_name(part, path)
            tensors |= open_part(folder / part)
        for name, entry in manifest.get("quantized", {}).items():
            tensors[name] = from_pieces(name, entry, tensors)
    return tensors


def write_converted(folder: Path, tensors: Mapping[str, Tensor], advance: Callable[[int], None]) -> None:
    """Add the tensors to a folder, and then a manifest of all that it holds."""
    parts = []
    for index, group in enumerate(_groups(tensors)):
        parts.append(f"{files.PART_PREFIX}{index:05}")
        write_part(folder / parts[-1], _plain(group))
        advance(sum(tensor.nbytes for tensor in group.values()))
    listing = _listing(folder)
    manifest = {"format_version": 1, "parts": parts, "files": listing, "crc32": folder_checksums(folder, listing)}
    if entries := {name: entry_of(tensor) for name, tensor in tensors.items() if isinstance(tensor, QuantizedTensor)}:
        version = 2 if all(entry["scheme"] in _SCHEMES_OF_VERSION_2 for entry in entries.values()) else 3
        manifest |= {"format_version": version, "quantized": entries}
    (folder / files.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def is_untouched(folder: Path) -> bool:
    """Whether `write_converted` made this folder, and nothing in it has been added or edited since."""
    try:
        manifest = files.read_json(folder / files.MANIFEST)
    except CheckpointError:
        return False
    listing, written = _listing(folder), (folder / files.MANIFEST).stat().st_mtime_ns
    return (
        manifest.get("format_version") in _FORMAT_VERSIONS
        and manifest.get("files") == listing
        and all((folder / name).stat().st_mtime_ns <= written for name in listing)
    )


def _listing(folder: Path) -> dict[str, int]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    sizes = {path.relative_to(folder).as_posix(): path.lstat().st_size for path in sorted(paths)}
    return {name: size for name, size in sizes.items() if name != files.MANIFEST}


def _plain(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    plain: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        plain |= to_pieces(name, tensor) if isinstance(tensor, QuantizedTensor) else {name: tensor}
    return plain


def _groups(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if group and sum(member.nbytes for member in group.values()) + tensor.nbytes > _PART_BYTES:
            yield group
            group = {}
        group[name] = tensor
    yield group
