"""Rows that were measured outlive whatever ends the run."""

import json
import signal
import sys

import pytest

from specjax.bench.load import _Reply
from specjax.bench.results.report import Report
from specjax.errors import ConfigError


def one_row_and_then(end, name="first"):
    def benchmark(settings, out):
        Report("kernel", {}).add("kernel", {"name": name, "us": 7}, out)
        end()

    return benchmark


def fail():
    raise ConfigError("It broke")


@pytest.mark.parametrize(("end", "status"), [(fail, "error: It broke"), (lambda: signal.raise_signal(15), 143)])
def test_the_table_is_printed_however_the_run_ends(bench, monkeypatch, end, status):
    monkeypatch.setattr("specjax.bench.kernel.run_kernel_benchmark", one_row_and_then(end))
    code, out = bench("kernel")
    assert code == status and "| first | 7  |" in out


def test_a_run_that_measures_nothing_leaves_the_last_ones_files(tmp_path):
    Report("kernel", {}).add("kernel", {"us": 7}, tmp_path)
    Report("kernel", {"model": "another"}).save(tmp_path)
    assert Report.load(tmp_path / "kernel.json").tables == {"kernel": [{"us": 7}]}


def test_a_files_field_cannot_drive_the_terminal(bench, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("specjax.bench.kernel.run_kernel_benchmark", one_row_and_then(fail, "\x1b[2J"))
    assert r"| \x1b[2J" in bench("kernel")[1]
    Report("kernel", {}).add("kernel", {"category": "\x1b[2J"}, None)
    assert capsys.readouterr().err == "category \\x1b[2J\n"


@pytest.mark.parametrize("chunk", [3, ["choices"], {"choices": [{}], "usage": "some"}])
def test_a_chunk_of_another_shape_is_an_error_of_its_request(chunk):
    with pytest.raises(ValueError, match="not in OpenAI's format"):
        _Reply(0).read(f"data: {json.dumps(chunk)}".encode())
