import dataclasses

from specjax.kernels import device


def pretend_device(monkeypatch, **facts):
    """Code that is traced from here on sees these in the device's profile."""
    profile = dataclasses.replace(device.device_profile(), **facts)
    monkeypatch.setattr(device, "_read", lambda: profile)
