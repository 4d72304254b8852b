import json
import shutil
import sys

import transformers

from specjax.bench.peers import peer_rows
from specjax.bench.results.report import Report
from specjax.bench.settings import PromptsSettings
from specjax.bench.transformers_peer import Peer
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
    [peer.job] = peer_rows(settings, Report("prompts", {}), {"raw": True})
    assert peer._encode(["a green boat"]) == Tokenizer.from_folder(path.parent).encode("a green boat")
