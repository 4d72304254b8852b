"""What is particular to ChatGLM's own format. test_families.py has its logits."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import CheckpointError, load_model
from specjax.model.layers.rope import LinearScaling
from specjax.model.loading.config import config_from_json
from specjax.text.tokenizer import Tokenizer
from tests.model.test_families import FOLDERS, assert_golden

SETTINGS = json.loads((FOLDERS["chatglm"] / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "ratio", "theta", "scaling"),
    [
        ("THUDM/ChatGLM2-6B-32K", 16, 1e4, LinearScaling(16)),
        ("THUDM/chatglm3-6b-32k", 50, 5e5, None),
        ("THUDM/glm-4-9b-chat", 500, 5e6, None),
        ("my-fine-tune", 500, 5e6, None),
    ],
)
def test_each_generation_has_its_own_meaning_of_the_rope_ratio(name, ratio, theta, scaling):
    rope = config_from_json(SETTINGS | {"_name_or_path": name, "rope_ratio": ratio}).rope
    assert (rope.theta, rope.scaling) == (theta, scaling)


@pytest.mark.parametrize(
    "changes",
    [
        {"_name_or_path": "my-fine-tune", "rope_ratio": 16},
        {"multi_query_attention": False},
        {"rmsnorm": False},
        {"add_bias_linear": True},
        {"quantization_bit": 4},
        {"pre_seq_len": 128},
    ],
    ids=lambda changes: [*changes][-1],
)
def test_what_is_not_computed_or_is_ambiguous_is_refused_by_name(changes):
    with pytest.raises(CheckpointError, match=[*changes][-1]):
        config_from_json(SETTINGS | changes)


def test_a_tokenizer_that_is_only_code_is_not_run(tmp_path):
    folder = shutil.copytree(FOLDERS["chatglm"], tmp_path / "model")
    settings = {"tokenizer_class": "ChatGLMTokenizer", "auto_map": {"AutoTokenizer": ["own.ChatGLMTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.model").write_bytes(b"\n\x05pieces")
    (folder / "own.py").write_text("raise SystemExit")
    assert Tokenizer.from_folder(folder) is None


def test_the_frequencies_that_published_checkpoints_hold_are_passed_over(tmp_path):
    folder = shutil.copytree(FOLDERS["chatglm"], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors") | {"transformer.rotary_pos_emb.inv_freq": np.ones(4, np.float16)}
    save_file(tensors, folder / "model.safetensors")
    assert_golden(load_model(folder, "float32"), "chatglm")
