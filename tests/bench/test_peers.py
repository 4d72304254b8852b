import json
import shutil
import sys

import pytest
import transformers

from specjax.bench.peers.launch import gpt_fast_rows, transformers_rows
from specjax.bench.peers.transformers_peer import Peer
from specjax.bench.results.report import Report
from specjax.bench.settings import PromptsSettings, RoundsSettings
from specjax.model.presets import preset_config
from specjax.text.tokenizer import Tokenizer


def test_the_peer_splits_a_prompt_as_the_engine_does(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    echo = tmp_path / "python"
    echo.write_text(f"#!{sys.executable}\nprint(input())")
    echo.chmod(0o755)
    settings = PromptsSettings(model=str(path.parent), peers=True, peer_python=echo)

    peer = Peer.__new__(Peer)  # making one imports torch
    peer.transformers = transformers
    [peer.job] = transformers_rows(settings, Report("prompts", {}), {"raw": True})
    assert peer._encode(["a green boat"]) == Tokenizer.from_folder(path.parent).encode("a green boat")


GENERATE = """
import torch
from model import Transformer
from tokenizer import get_tokenizer

def decode_one_token(model, token, position):
    return token + 1

def decode_n_tokens(model, token, position, count, temperature, top_k):
    tokens = [token := decode_one_token(model, token, position) for _ in range(count)]
    print(type(decode_one_token).__name__, model.sizes, model.caches, temperature, file=open(__file__ + ".log", "a"))
    return tokens, None
"""
MODEL = """
from unittest import mock
ModelArgs = dict

def Transformer(sizes):
    model = mock.MagicMock(sizes=sizes)
    model.setup_caches = lambda *shape: setattr(model, "caches", shape)
    model.to().to_empty.return_value = model.eval.return_value = model
    return model
"""
TORCH = """
import functools, sys
from unittest import mock
sys.modules["torch"] = mock.MagicMock(compile=lambda function, **options: functools.partial(function))
sys.modules["torch"].cuda.is_available.return_value = False
sys.modules["torch"].__version__ = "9"
exec(sys.argv[-1])
"""


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "generate.py").write_text(GENERATE)
    (tmp_path / "model.py").write_text(MODEL)
    return tmp_path


def test_gpt_fast_runs_its_own_loop_compiled_at_the_models_shape(checkout):
    python = checkout / "python"
    python.write_text(f"#!{sys.executable}{TORCH}")
    python.chmod(0o755)
    settings = RoundsSettings(model="llama-68m", gpt_fast=checkout, peer_python=python)
    report = Report("rounds", {})
    [row] = gpt_fast_rows(settings, preset_config("llama-68m"), report, {"prompts": [[[1] * 100] * 2]})
    assert (row["peer"], row["batch"], row["context"]) == ("gpt-fast", 2, 100)
    assert row["tokens_per_s"] == pytest.approx(2000 / row["round_ms"]) and report.tables["peer"][0]["torch"] == "9"
    [call] = set((checkout / "generate.py.log").read_text().splitlines())
    assert call.startswith("partial ") and "'n_layer': 2" in call and call.endswith("(2, 256) 0.0")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("qwen3-8b", "only Llama's"),
        ("tiny --quantization fp8", "int8 or int4"),
        ("tiny --kv-cache-dtype fp8", "weights"),
    ],
)
def test_gpt_fast_is_refused_for_other_work_than_it_does(bench, checkout, arguments, cause):
    assert cause in bench("rounds", *arguments.split(), "--gpt-fast", checkout)[0]
