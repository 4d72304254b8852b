"""Building and loading the CPU's kernels, and sharing their threads."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import ConfigError
from specjax.kernels.choice import Choice, choose_backend, fastest_dtype
from specjax.kernels.matmul.fused import matmul
from specjax.kernels.native import library
from specjax.kernels.native.build import FLAGS, SOURCES
from tests.devices import pretend_device

pytestmark = pytest.mark.native

ROOT = Path(__file__).parents[3]


def test_a_cpu_takes_its_kernels_in_every_dtype_and_a_gpu_refuses_them(monkeypatch):
    assert {choose_backend("auto", dtype) for dtype in ("float32", "bfloat16")} == {Choice("native")}
    assert fastest_dtype() is None
    pretend_device(monkeypatch, platform="gpu", kind="A GPU")
    with pytest.raises(ConfigError, match="needs a CPU"):
        choose_backend("native", "bfloat16")


@pytest.mark.parametrize(
    "variable, value, reason",
    [
        ("PATH", "", "install g\\+\\+ or clang"),
        ("CXX", "no-such-compiler", "no-such-compiler"),
        ("CXX", "false", "failed"),
    ],
)
def test_without_a_compiler_it_says_so_and_runs_in_xla(monkeypatch, caplog, variable, value, reason):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(library, "_library", library._library.__wrapped__)
    assert choose_backend("auto", "bfloat16").backend == "xla" and fastest_dtype() == "float32"
    assert "runs everything in XLA" in caplog.text
    with pytest.raises(ConfigError, match=reason):
        choose_backend("native", "bfloat16")


def test_threads_follow_the_cores_the_quota_and_the_variable(monkeypatch, tmp_path):
    monkeypatch.delenv("SPECJAX_CPU_THREADS", raising=False)
    monkeypatch.setattr(library, "host_cores", lambda: 64)
    monkeypatch.setattr(library.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(library, "_QUOTA", tmp_path / "cpu.max")
    assert library.thread_count() == 32
    for text, expected in (("max 100000\n", 32), ("250000 100000\n", 3)):
        library._QUOTA.write_text(text)
        assert library.thread_count() == expected
    monkeypatch.setenv("SPECJAX_CPU_THREADS", " 5")
    assert library.thread_count() == 5
    for bad in ("0", "-1", "two"):
        monkeypatch.setenv("SPECJAX_CPU_THREADS", bad)
        with pytest.raises(ConfigError, match="SPECJAX_CPU_THREADS"):
            library.thread_count()


def test_float64_is_refused_and_not_misread():
    with jax.enable_x64():
        assert matmul(jnp.ones((1, 4), jnp.float32), jnp.ones((2, 4), jnp.float32), "native").tolist() == [[4, 4]]
        with pytest.raises(ConfigError, match="float64"):
            matmul(jnp.ones((1, 4)), jnp.ones((2, 4)), "native")


def test_callers_side_by_side_and_under_vmap_get_the_same_bits():
    random = np.random.default_rng(0)
    x = random.standard_normal((200, 3, 256)).astype(jnp.bfloat16)
    weight = jnp.asarray(random.standard_normal((700, 256)), jnp.bfloat16)
    multiply = jax.jit(lambda x: matmul(x, weight, "native"))
    expected = np.asarray(multiply(x))
    with ThreadPoolExecutor(4) as callers:
        np.testing.assert_array_equal(list(callers.map(lambda rows: np.asarray(multiply(rows)), x)), expected)
    np.testing.assert_array_equal(jax.vmap(multiply)(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler",
    ["g++ -mno-avx512f -mno-avxvnni", "g++ -mno-avx512f", "g++ -mno-avx512vnni -mno-avx512bf16", "clang++"],
)
def test_fewer_instructions_other_compilers_and_more_threads(compiler):
    if not shutil.which(compiler.split()[0]) or ("-mno" in compiler and os.uname().machine != "x86_64"):
        pytest.skip(f"needs {compiler}")
    files = ["tests/kernels/native/test_matmul.py", "tests/paged_attention"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "native and not slow", *files]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CXX": compiler, "SPECJAX_CPU_THREADS": "5"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["armv8-a", "armv8.2-a+dotprod"])
def test_neon_under_emulation_agrees_with_this_processor(architecture, tmp_path):
    if not all(map(shutil.which, ("g++", "aarch64-linux-gnu-g++", "qemu-aarch64"))):
        pytest.skip("needs g++, aarch64-linux-gnu-g++ and qemu-aarch64")

    def results(compiler, *emulator):
        source = Path(__file__).with_name("every_kernel.cc")
        subprocess.run([*compiler, *FLAGS, f"-I{SOURCES}", source, "-o", tmp_path / "program"], check=True)
        return np.frombuffer(subprocess.check_output([*emulator, tmp_path / "program"]), np.float32)

    expected = results(["g++", "-march=native", "-fsanitize=address"], "env", "ASAN_OPTIONS=detect_leaks=0")
    found = results(["aarch64-linux-gnu-g++", f"-march={architecture}", "-static"], "qemu-aarch64")
    assert np.isfinite(expected).all() and expected.std() > 0.1
    np.testing.assert_allclose(found, expected, atol=1e-5)
