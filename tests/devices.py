import dataclasses

import jax
import pytest

from specjax.kernels import device


def pretend_device(monkeypatch, **facts):
    """Code that is traced from here on sees these in the device's profile."""
    profile = dataclasses.replace(device.device_profile(), **facts)
    monkeypatch.setattr(device, "_read", lambda: profile)


def skip_without_interpreter():
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter runs these kernels from JAX 0.12 on")
