import gc
import json
import os
import shutil
from pathlib import Path

import jax
import pytest
from safetensors.numpy import load_file, save_file

from specjax.kernels.device import device_profile

GOLDEN = Path(__file__).parent / "golden"
_MAPS, _MOST_MAPS = Path("/proc/self/maps"), 30_000

# The kernels' interpreter holds one of XLA's threads for each warpgroup, and would wait for ever on two cores.
os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count(), 6)))

# Compiling is most of the suite's time. Tiny models gain nothing from optimised code, and workers share programs.
if jax.default_backend() == "cpu":
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_configure(config):
    if hasattr(config, "cache"):
        cache = os.environ.get("JAX_COMPILATION_CACHE_DIR") or str(config.cache.mkdir("jax"))
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_runtest_setup(item):
    if gpu := item.get_closest_marker("gpu"):
        if "sm80" in gpu.args and not device_profile().has_mma:
            pytest.skip("needs an NVIDIA GPU from Ampere on")
        if "sm80" not in gpu.args and not device_profile().is_hopper:
            pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("native") and not device_profile().is_cpu:
        pytest.skip("needs JAX to run on the CPU")
    if item.get_closest_marker("slow"):
        _forget_programs_if_many()


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    _forget_programs_if_many()


def _forget_programs_if_many():
    """Each of XLA's CPU kernels takes memory mappings, of which Linux allows a process 65,530."""
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > _MOST_MAPS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def own_notes_of_trained_drafters(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data home"))


@pytest.fixture(scope="session")
def golden():
    return GOLDEN


@pytest.fixture
def copy_of(tmp_path):
    """Copies a golden checkpoint, changing config.json's settings and any tensors. None drops a tensor."""

    def copy(case, tensors=None, **settings):
        folder = shutil.copytree(GOLDEN / "llama" / case, tmp_path / "my modèle")
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        if tensors:
            merged = load_file(folder / "model.safetensors") | tensors
            save_file(
                {name: value for name, value in merged.items() if value is not None}, folder / "model.safetensors"
            )
        return folder

    return copy
