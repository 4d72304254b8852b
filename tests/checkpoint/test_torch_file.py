import pickle
import random
import zipfile

import numpy as np
import pytest

from specjax.checkpoint.formats.torch_file import open_torch_file
from specjax.errors import CheckpointError
from tests.mutations import mutate

VALUES = np.arange(6, dtype=np.float32)


def write_zip(path, pickled, members=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in {"data.pkl": pickled, **(members or {"data/0": VALUES.tobytes()})}.items():
            archive.writestr(f"archive/{name}", data)
    return path


def opcodes(value):
    return pickle.dumps(value, protocol=2)[2:-1]


def one_tensor(offset, shape, strides, then=b""):
    """What `torch.save({"x": view})` pickles, for a view of `VALUES`."""
    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\x06tQ"
    view = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"".join(map(opcodes, (offset, shape, strides))) + b"tR"
    return b"}Vx\n" + view + then + b"s."


def read_all(path):
    return {name: tensor.read() for name, tensor in open_torch_file(path).items()}


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    ("view", "expected"),
    [((1, (2, 2), (1, 3)), [[1, 4], [2, 5]]), ((5, (), ()), 5), ((0, (0, 2), (2, 1)), [])],
)
def test_a_view_reads_its_own_elements(tmp_path, view, expected, compression):
    assert read_all(write_zip(tmp_path / "x", one_tensor(*view), compression=compression))["x"].tolist() == expected


@pytest.mark.parametrize(
    "view",
    [
        (1, (6,), (1,)),
        (0, (2,), (6,)),
        (-1, (2,), (1,)),
        (3, (2,), (-1,)),
        (0, (10**12,), (0,)),
        (0, (2, 2), (1,)),
        (0, (2,), (1,), opcodes({"offset": 99}) + b"b"),
    ],
)
def test_a_view_cannot_leave_its_storage(tmp_path, view):
    with pytest.raises(CheckpointError, match="a tensor"):
        open_torch_file(write_zip(tmp_path / "x", one_tensor(*view)))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(tmp_path, protocol, zipped):
    marker, path = tmp_path / "marker", tmp_path / "x"

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    pickled = pickle.dumps({"x": Payload()}, protocol)
    write_zip(path, pickled) if zipped else path.write_bytes(pickled)
    with pytest.raises(CheckpointError, match="runs no code"):
        open_torch_file(path)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("pickled", "members", "cause"),
    [
        (pickle.dumps({"epoch": 3}), None, "more than named tensors"),
        (b"}r\xff\xff\xff\x7f.", None, "memo index"),
        (b"\x8e" + (1 << 60).to_bytes(8, "little") + b".", None, "truncated"),
        (one_tensor(0, (2,), (1,)), {"data/0": b"1234"}, "wrong length"),
        (one_tensor(0, (2,), (1,)), {"byteorder": b"big"}, "little-endian"),
    ],
)
def test_other_contents_are_refused(tmp_path, pickled, members, cause):
    with pytest.raises(CheckpointError, match=cause):
        open_torch_file(write_zip(tmp_path / "x", pickled, members))


@pytest.mark.filterwarnings("ignore:.*invalid .*escape sequence")
@pytest.mark.parametrize("target", ["pickle", "zip", "legacy"])
def test_fuzzed_files_are_read_or_refused_in_one_line(golden, tmp_path, target):
    zipped = golden / "llama" / "bin-tied" / "pytorch_model.bin"
    legacy = (golden / "llama" / "bin-legacy-sharded" / "pytorch_model-00001-of-00002.bin").read_bytes()
    with zipfile.ZipFile(zipped) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    pickled = members.pop("data.pkl")
    rng, path, refused, trials = random.Random(0), tmp_path / "x", 0, 400
    for _ in range(trials):
        if target == "pickle":  # zipped afresh, or the checksum would stop every mutation
            write_zip(path, mutate(pickled, rng), members)
        else:
            path.write_bytes(mutate(zipped.read_bytes() if target == "zip" else legacy, rng))
        try:
            for tensor in open_torch_file(path).values():
                array = tensor.read()
                assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)
        except CheckpointError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 0 < refused < trials
