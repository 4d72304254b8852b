"""Several devices, and several hosts, each in processes of their own."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from specjax.model.saving import save_model
from tests.tiny_loras import write_lora
from tests.tiny_models import tiny_model

HERE = Path(__file__).parent


def on_cpus(count):
    return {"env": os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}, "cwd": HERE.parents[1]}


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_eight_devices(marks):
    files = HERE / "on_eight_devices.py", HERE / "in_stages.py"
    subprocess.run([sys.executable, "-m", "pytest", *files, "-m", marks], check=True, **on_cpus(8))


@pytest.mark.slow
@pytest.mark.parametrize("stages", ["1", "2"])
def test_two_hosts_give_the_ids_of_one_device(stages, tmp_path):
    save_model(model := tiny_model(num_layers=3), tmp_path / "model")
    write_lora(tmp_path / "lora", model, 0)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [sys.executable, "-m", "tests.engine.two_hosts"]
    hosts = [
        subprocess.Popen([*command, index, port, tmp_path, stages], stdout=subprocess.PIPE, **on_cpus(2))
        for index in "01"
    ]
    try:
        printed = hosts[0].communicate(timeout=900)[0]
        assert [host.wait(timeout=60) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    across, alone = json.loads(printed.splitlines()[-1])
    assert across == alone and len(set(map(tuple, alone))) == 6
