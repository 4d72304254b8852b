import importlib
import os
import sys

import jax
import pytest

from specjax.cli import install, main
from specjax.kernels.native.library import native_library
from tests.devices import pretend_device

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it plays a machine whose GPU JAX cannot see")

H100 = "echo 'NVIDIA H100, 580.65.06, 9.0'"


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Runs the command with a script as nvidia-smi, and with CUDA plugins that are only package metadata."""
    native_library()  # while the compiler is on the path
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.syspath_prepend(tmp_path)

    def run(smi=None, plugins=(), version=jax.lib.__version__, trial=lambda: "skipped", words=(), **variables):
        os.environ.update(variables)
        monkeypatch.setattr(importlib.import_module("specjax.cli.commands.doctor"), "trial_run", trial)
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        for cuda in plugins:
            (folder := tmp_path / f"jax_cuda{cuda}_plugin-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: jax-cuda{cuda}-plugin\nVersion: {version}\n")
        importlib.invalidate_caches()
        with pytest.raises(SystemExit) as exit:
            main(["doctor", *map(str, words)])
        return exit.value.code, capsys.readouterr().out

    return run


def test_a_machine_without_a_gpu_is_healthy(doctor):
    code, out = doctor(trial=install.trial_run)
    assert code == 0 and "NVIDIA" not in out and "gave 8 tokens with a drafter, on the native back end" in out
    assert all(
        fact in out for fact in (f"jax {jax.__version__},", "device   cpu", "Back end     native, with", "nothing")
    )


def test_an_engine_that_cannot_take_a_step_is_not_healthy(doctor, monkeypatch):
    monkeypatch.setattr("specjax.engine.scheduler.scheduler.Scheduler.step", lambda _: 1 >> 0.5)
    code, out = doctor(trial=install.trial_run)
    assert code == 1 and "To change    The install is broken" in out and "unsupported operand" in out


def test_a_library_that_cannot_be_imported_and_versions_out_of_range_are_named(doctor, tmp_path, monkeypatch):
    (folder := tmp_path / "specjax-9.dist-info").mkdir()
    needs = ["jax<0.1", "numpy>=1", "no-such-library", "nor-this; extra == 'dev'"]
    (folder / "METADATA").write_text("Name: specjax\nVersion: 9\n" + "".join(f"Requires-Dist: {n}\n" for n in needs))
    monkeypatch.setitem(sys.modules, "specjax.model.loading.memory", None)
    code, out = doctor()
    unsupported, missing, broken = (line for line in out.splitlines() if line.startswith("To change"))
    assert code == 1 and f'not support jax {jax.__version__}; run `pip install "jax<0.1"`' in unsupported
    assert "no-such-library is not installed" in missing and "The install is broken (ModuleNotFoundError" in broken


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ({"smi": H100}, f'not installed; run `pip install "jax[cuda13]=={jax.__version__}"`'),
        ({"smi": "echo 'Tesla V100, 580.1, 7.0'"}, "jax[cuda12]"),
        ({"smi": "echo 'NVIDIA A100, 535.1, 8.0'", "plugins": [13]}, "too old for CUDA 13"),
        ({"smi": "echo 'NVIDIA A100, 470.1, 8.0'"}, "driver, 525 or later"),
        ({"smi": "exit 9"}, "a working NVIDIA driver"),
        ({"smi": H100, "plugins": [12, 13]}, "two CUDA builds"),
        ({"smi": H100, "plugins": [12], "version": "0.1"}, "jaxlib's version; run `pip install \"jax[cuda12]"),
        ({"smi": H100, "plugins": [13], "JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS is 'cpu'; unset it"),
        ({"smi": H100, "plugins": [13], "CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES is ''"),
        ({"smi": H100, "plugins": [13]}, "LD_LIBRARY_PATH"),
    ],
)
def test_a_gpu_that_jax_cannot_see_is_pointed_out(doctor, machine, advice):
    code, out = doctor(**machine)
    [line] = (line for line in out.splitlines() if line.startswith("To change"))
    assert code == 1 and "JAX cannot see the" in line and advice in line


def kernels(out):
    return dict(line.split(maxsplit=1)[1].split(": ", 1) for line in out.splitlines() if line.startswith("Kernel"))


def test_a_models_kernels_are_chosen_one_operation_at_a_time(doctor, monkeypatch):
    assert set(kernels(doctor(words=["phi-3-mini", "--dtype", "bfloat16"])[1]).values()) == {"native"}
    pretend_device(monkeypatch, platform="gpu", kind="T4", compute_capability=(7, 5))
    assert set(kernels(doctor(words=["phi-3-mini"])[1]).values()) == {
        "xla, and not mosaic-sm80: it needs an NVIDIA GPU from Ampere on, and this device is 'T4'"
    }
    pretend_device(monkeypatch, platform="gpu", compute_capability=(9, 0))
    odd_heads = kernels(doctor(words=["phi-3-mini"])[1])
    assert odd_heads["attention, heads of 96, window 2047"].endswith("a head size of 64, 128 or 256, not 96")
    assert odd_heads["matmul attention.qkv, 9216 x 3072"] == "mosaic"
    code, out = doctor(words=["gemma-3-1b", "--quantization", "int4"])
    assert code == 0 and "26 layers" in out and set(kernels(out).values()) == {"mosaic"}
    assert {"attention, heads of 256", "attention, heads of 256, window 512"} <= kernels(out).keys()


def test_an_ampere_card_takes_its_kernels_unless_xla_is_asked_for(doctor, monkeypatch):
    words = ["llama-3.2-1b", "--dtype", "bfloat16"]
    pretend_device(monkeypatch, platform="gpu", compute_capability=(8, 6))
    chosen = kernels(doctor(words=words)[1])
    assert "only Hopper" in chosen.pop("a layer's matmuls as one kernel")
    assert set(chosen.values()) == {"mosaic-sm80"}
    asked = kernels(doctor(words=[*words, "--backend", "xla"])[1])
    assert all(choice.startswith("xla") for choice in asked.values())


def test_a_checkpoint_is_described_and_its_options_need_it(doctor, golden):
    code, out = doctor(words=[golden / "families/smollm3"])
    assert code == 0 and {"cache write, RoPE on 0 of 8", "cache write, RoPE on 8 of 8"} <= kernels(out).keys()
    assert doctor(words=["--quantization", "int8"])[0] != 0


def test_a_checkpoint_in_a_scheme_with_no_kernel_says_so(doctor, golden, monkeypatch):
    pretend_device(monkeypatch, platform="gpu", compute_capability=(9, 0))
    code, out = doctor(words=[golden / "quantized/ct-nvfp4", "--dtype", "bfloat16"])
    assert code == 0 and "weights in nvfp4" in out
    assert kernels(out)["matmul attention.qkv, 96 x 32"].endswith("it reads int8, fp8 and int4, not nvfp4")
