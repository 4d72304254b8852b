"""Loading takes less than 1.5 times the loaded weights, on a CPU, where the weights themselves count towards that."""

import json
import pickle
import shutil
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from specjax import SpecjaxError, load_model
from specjax.checkpoint.folder import open_checkpoint
from specjax.model.loading.conversion import convert

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

# The golden model's vocabulary, width and MLP, grown to llama-68m's. Loading that in half the precision it is stored
# in is the hard case: each of its two embeddings takes, as stored, nearly three quarters of the loaded size.
GROWN = {48: 32_000, 16: 768, 24: 3072}
PEAK_OVER_WEIGHTS = """
import pathlib, re, sys
import jax
jax.config.update("jax_platforms", "cpu")
from specjax.checkpoint.folder import open_checkpoint
from specjax.model.loading.config import read_config
from specjax.model.loading.kinds import load_model

def resident(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

jax.devices()
read_config(open_checkpoint(sys.argv[1]))  # imports transformers, whose size does not follow the weights'
before = resident("VmRSS")
model = load_model(*sys.argv[1:])
print((resident("VmHWM") - before) / sum(leaf.nbytes for leaf in jax.tree.leaves(model)))
"""


def save_bin(arrays, path):
    """Write float32 arrays as `torch.save` does."""

    def opcodes(*values):
        return b"".join(pickle.dumps(value, protocol=2)[2:-1] for value in values)

    pickled = b"}"
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            storage = b"(Vstorage\nctorch\nFloatStorage\n" + opcodes(name, "cpu", array.size) + b"tQ"
            view = opcodes(0, array.shape, tuple(stride // array.itemsize for stride in array.strides))
            pickled += opcodes(name) + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"tRs"
            archive.writestr(f"archive/data/{name}", array.tobytes())
        archive.writestr("archive/data.pkl", pickled + b".")


@pytest.fixture(scope="module")
def folders(golden, tmp_path_factory):
    root, small = tmp_path_factory.mktemp("memory"), open_checkpoint(golden / "llama" / "plain")
    sizes = {key: GROWN[small.config[key]] for key in ("vocab_size", "hidden_size", "intermediate_size")}
    arrays = {name: np.ones([GROWN[n] for n in tensor.shape], np.float32) for name, tensor in small.tensors.items()}
    for kind, save, name in [("safetensors", save_file, "model.safetensors"), ("bin", save_bin, "pytorch_model.bin")]:
        (root / kind).mkdir()
        (root / kind / "config.json").write_text(json.dumps(small.config | sizes | {"head_dim": None}))
        save(arrays, root / kind / name)
    convert(root / "safetensors", root / "converted")
    yield root
    shutil.rmtree(root)


@pytest.mark.parametrize(
    "kind", ["safetensors", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("bin", "converted"))]
)
def test_peak_memory(folders, kind):
    command = [sys.executable, "-c", PEAK_OVER_WEIGHTS, folders / kind, "bfloat16"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert 0.9 < float(run.stdout) < 1.5


def test_a_model_that_cannot_fit_is_refused_by_the_bytes_that_it_would_take(golden, monkeypatch):
    folder = golden / "llama" / "tied-llama3"
    needed = sum(leaf.nbytes for leaf in jax.tree.leaves(load_model(folder, "float32")))
    monkeypatch.setattr("specjax.model.loading.memory.free_host_bytes", lambda: needed - 1)
    with pytest.raises(SpecjaxError, match="--quantization"):
        load_model(folder, "float32")
    load_model(folder, "float32", quantization="int8")
