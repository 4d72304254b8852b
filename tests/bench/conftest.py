import os
import sys

import pytest

from specjax.bench import kernel
from specjax.bench.measure import bandwidth, timing
from specjax.cli import main
from specjax.model.draft.layers_config import layers_to_json
from specjax.model.families.llama import Llama
from tests.tiny_checkpoints import GOLDEN, with_tokenizer
from tests.tiny_models import TINY


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command, with a preset "tiny" and with little memory and time to measure over."""
    monkeypatch.setitem(Llama.presets, "tiny", layers_to_json(TINY))
    monkeypatch.setattr(bandwidth, "_CPU_BYTES", 2**20)
    monkeypatch.setattr(kernel, "_LEAST_BYTES", 2**15)
    monkeypatch.setattr(kernel, "_LEAST_CALLS", 2)
    monkeypatch.setattr(timing, "_SECONDS_PER_ROW", 0.02)
    monkeypatch.setattr("specjax.cli.common.keep_compiled_programs", lambda: None)
    monkeypatch.setattr(os, "_exit", sys.exit)  # how a command leaves after Ctrl-C

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["bench", *map(str, arguments)])
        return exit.value.code, capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return with_tokenizer(GOLDEN / "plain", tmp_path_factory.mktemp("model"), max_position_embeddings=1024)
