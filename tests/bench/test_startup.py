import os

import jax
import numpy as np
import pytest

from specjax import GenerationError, load_drafter, load_model
from specjax.bench.measure.command import Command
from specjax.bench.results.report import Report
from specjax.bench.workloads.checkpoints import write_random_eagle3, write_random_model
from specjax.model.draft.layers_config import layers_to_json
from specjax.text.tokenizer import Tokenizer
from tests.tiny_models import TINY


@pytest.fixture
def model(tmp_path):
    settings = layers_to_json(TINY) | {"vocab_size": 1024}  # with room for the ids that a load sends
    write_random_model(settings, np.dtype(jax.numpy.bfloat16), tmp_path / "model")
    return tmp_path / "model"


def test_random_folders_load_as_checkpoints(model, tmp_path):
    target = load_model(model)
    write_random_eagle3(target.config, target.dtype, tmp_path / "head")
    matrices = [leaf for leaf in jax.tree.leaves((target, load_drafter(tmp_path / "head", target))) if leaf.ndim == 2]
    assert [np.std(np.float32(each)) for each in matrices] == pytest.approx([0.02] * len(matrices), rel=0.2)
    assert Tokenizer.from_folder(model).encode("w3 w1") == [3, 1]


def test_a_command_that_fails_is_not_waited_for():
    with Command(["generate", "--no-such-option"], os.environ) as command:
        with pytest.raises(GenerationError, match=r"status 2.*no-such-option"):
            command.wait_for("Serving")
        with pytest.raises(GenerationError, match="status 2"):
            command.first_output()


@pytest.mark.slow
def test_both_commands_start_twice_and_the_server_is_loaded(bench, model, tmp_path):
    code, _ = bench("startup", model, "--concurrency", 2, "--context", 8, "--max-tokens", 4, "--out", tmp_path)
    tables = Report.load(tmp_path / "startup.json").tables
    starts = [(row["command"], row["start"]) for row in tables["startup"]]
    assert code == 0 and starts == [(name, start) for name in ("generate", "serve") for start in ("cold", "second")]
    assert all(row["first_token_s"] > 0 for row in tables["startup"][:2])
    assert all(0 < row["listening_s"] < row["first_answer_s"] for row in tables["startup"][2:])
    assert [(row["requests"], row["tokens"]) for row in tables["serve"]] == [(4, 16)]
    assert "Every batch size is ready" in (tmp_path / "startup-serve-cold.log").read_text()
