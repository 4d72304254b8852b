"""`specjax doctor`."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from specjax.cli import common
from specjax.cli.compile_cache import objection_to_folder, programs_folder
from specjax.cli.install import trial_run, unmet_requirements
from specjax.errors import ConfigError, brief, out_of_memory
from specjax.terminal import say, show

if TYPE_CHECKING:
    import jax

_LIBRARIES = ("specjax", "jax", "jaxlib", "flax", "transformers", "tokenizers", "huggingface-hub")
_PLUGINS = {12: "jax-cuda12-plugin", 13: "jax-cuda13-plugin"}
_OLDEST_DRIVER = {12: 525, 13: 580}  # for each CUDA build of JAX
_OLDEST_CARD_FOR_13 = 7.5
_SMI_SECONDS = 20


class _Card(NamedTuple):
    name: str
    driver: int
    capability: float


def doctor(
    model: Annotated[
        str | None, typer.Argument(help="A model or a preset, to list the kernels that it would use.")
    ] = None,
    revision: common.Revision = None,
    dtype: common.Dtype = "auto",
    quantization: common.Quantization = None,
    kv_cache_dtype: common.KvCacheDtype = "auto",
    backend: common.Backend = "auto",
) -> None:
    """Check the install and the devices, and run a tiny model."""
    if model is None and (revision, dtype, quantization, kv_cache_dtype, backend) != (
        None,
        "auto",
        None,
        "auto",
        "auto",
    ):
        raise ConfigError("These options describe a model; name one, as in `specjax doctor MODEL`")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a server may be using the card
    versions = _versions()
    cards = _cards()
    _show("Python", f"{platform.python_version()} on {platform.platform()}")
    _show("Packages", ", ".join(f"{name} {version}" for name, version in versions.items()))
    for card in cards:
        _show("NVIDIA GPU", f"{card.name}, driver {card.driver}")

    problems = list(unmet_requirements())
    try:
        for problem in _examine(cards, versions):
            problems.append(problem)
    except Exception as error:  # libraries that do not fit one another can raise anything
        advice = "see above" if problems else "install specjax again, in a new environment"
        broken = f"The install is broken ({type(error).__name__}: {brief(error)}); {advice}"
        full = f"The device has no memory free ({brief(error)}); stop what else uses it"
        problems.append(full if out_of_memory(error) else broken)
    for problem in problems or ["nothing"]:
        _show("To change", problem)
    if problems:
        sys.exit(1)
    if model is not None:
        from specjax.cli.model_report import model_report  # imports JAX, which `--help` should not wait for

        for label, text in model_report(model, revision, dtype, quantization, kv_cache_dtype, backend):
            _show(label, text)


def _examine(cards: list[_Card], versions: dict[str, str]) -> Iterator[str]:
    """Shows each fact as it is found, since a broken library may end the process. Yields the problems."""
    import jax
    from huggingface_hub.constants import HF_HUB_CACHE

    from specjax.model.loading.memory import free_host_bytes

    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if JAX_PLATFORMS leaves it no back end
        devices = []
        yield f"JAX cannot start with JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS', '')}: {brief(error)}"
    if cards and not any(device.platform == "gpu" for device in devices):
        yield from (f"JAX cannot see the {cards[0].name}: {cause}" for cause in _why_unseen(cards[0], versions))
    if objection := objection_to_folder(programs_folder()):
        yield f"Compiled programs cannot be kept ({objection}); set JAX_COMPILATION_CACHE_DIR"

    for device in devices:
        _show("JAX device", _describe(device))
    if devices:
        _show("Back end", _backend())
    _show("Host memory", f"{free_host_bytes() / 1e9:.1f} GB free")
    _show("Models", HF_HUB_CACHE)
    _show("Programs", programs_folder())
    if devices:
        say("Compiling a tiny model, to try it.")
        _show("Test run", trial_run())


def _show(label: str, text: str) -> None:
    show(f"{label:<12} {text}")


def _versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in (*_LIBRARIES, *_PLUGINS.values())}
    return {name: package.version for name, package in found.items() if package}


def _cards() -> list[_Card]:
    """The driver's own list, which owes nothing to JAX."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_SMI_SECONDS).stdout
        rows = [line.rsplit(", ", 2) for line in listing.splitlines()]
        return [_Card(name, int(driver.partition(".")[0]), float(capability)) for name, driver, capability in rows]
    except FileNotFoundError:
        return []
    except (OSError, subprocess.SubprocessError, ValueError):
        return [_Card("GPU that nvidia-smi fails to list", 0, 0)]


def _why_unseen(card: _Card, versions: dict[str, str]) -> Iterator[str]:
    build = 13 if card.driver >= _OLDEST_DRIVER[13] and card.capability >= _OLDEST_CARD_FOR_13 else 12
    plugins = [cuda for cuda, name in _PLUGINS.items() if name in versions]

    def install(cuda: int) -> str:
        return f'run `pip install "jax[cuda{cuda}]=={versions["jax"]}"`'

    if card.driver < _OLDEST_DRIVER[12]:
        yield f"it needs a working NVIDIA driver, {_OLDEST_DRIVER[12]} or later; see what `nvidia-smi` prints"
    elif not plugins:
        yield f"its CUDA build is not installed; {install(build)}"
    elif len(plugins) > 1:
        yield f"two CUDA builds are installed; in a new environment, {install(build)}"
    elif plugins[0] > build:
        yield f"the card or its driver is too old for CUDA {plugins[0]}; in a new environment, {install(build)}"
    elif versions[_PLUGINS[plugins[0]]] != versions["jaxlib"]:
        yield f"its CUDA build is not at jaxlib's version; {install(plugins[0])}"
    elif not any(_hiding_variables()):
        yield "CUDA did not start; read JAX's warning above, and try with LD_LIBRARY_PATH unset"
    for name in _hiding_variables():
        yield f"{name} is {os.environ[name]!r}; unset it"


def _hiding_variables() -> Iterator[str]:
    if (platforms := os.environ.get("JAX_PLATFORMS")) and not platforms.startswith(("cuda", "gpu")):
        yield "JAX_PLATFORMS"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        yield "CUDA_VISIBLE_DEVICES"


def _describe(device: jax.Device) -> str:
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return f"{device.device_kind} {device.id}" + (f", of which JAX may use {limit / 1e9:.1f} GB" if limit else "")


def _backend() -> str:
    from specjax.kernels.choice import choose_backend, kernels_for
    from specjax.kernels.native.library import native_library

    choice = choose_backend("auto", "bfloat16")
    if choice.backend == "native":
        return f"native, with {native_library().instructions}, on {native_library().threads} threads"
    if not choice.reason:
        return f"{choice.backend} for 16-bit models, and xla for float32"
    return f"xla, and not {kernels_for('auto')}: {choice.reason}"
