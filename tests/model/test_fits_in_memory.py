import types

import jax
import psutil
import pytest

from specjax.errors import ConfigError
from specjax.model.loading import memory
from specjax.model.loading.memory import check_fits_in_memory

GB = 10**9


def card(in_use):
    stats = {"bytes_limit": 60 * GB, "bytes_in_use": in_use * GB}
    return types.SimpleNamespace(device_kind="H100", memory_stats=lambda: stats)


def test_weights_must_fit_in_what_the_fullest_card_has_free():
    check_fits_in_memory("big", 100 * GB, [card(0), card(10)])
    with pytest.raises(ConfigError, match=r"big needs 101.0 GB .* 100.0 GB is free on 2 x H100") as caught:
        check_fits_in_memory("big", 101 * GB, [card(0), card(10)])
    assert "--quantization" in str(caught.value) and "--tensor-parallel-size" in str(caught.value)


def test_a_cpu_has_the_hosts_memory_or_its_containers(tmp_path, monkeypatch):
    limit, cpu = tmp_path / "memory.max", jax.devices("cpu")[:1]
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", [limit])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=999 * GB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: types.SimpleNamespace(free=GB))
    limit.write_text("max\n")
    check_fits_in_memory("big", 1000 * GB, cpu)
    with pytest.raises(ConfigError, match=r"1000\.0 GB is free on this machine"):
        check_fits_in_memory("big", 1001 * GB, cpu * 2)
    limit.write_text(f"{500 * GB}\n")
    with pytest.raises(ConfigError, match="free on this machine"):
        check_fits_in_memory("big", 502 * GB, cpu)
