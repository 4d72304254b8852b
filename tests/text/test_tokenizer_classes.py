"""tokenizer.json says how a text is split, whatever class the settings name, on every release of transformers."""

import json

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from specjax.text.tokenizer import Tokenizer
from tests.tiny_tokenizers import BOS, EOS, byte_level, metaspace

TEXT = "Two green boats\n  cost 1234, é 日本</s>a cab"


def saved(folder, hf, label, model_type="llama", **settings):
    hf.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": label} | settings))
    return Tokenizer.from_folder(folder)


def letter_by_letter():
    """Splits as no class does."""
    hf = byte_level()
    steps = [pre_tokenizers.Split("a", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    hf.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return hf


@pytest.mark.parametrize("build", [byte_level, letter_by_letter, metaspace])
@pytest.mark.parametrize(
    ("label", "model_type"),
    [
        ("LlamaTokenizerFast", "llama"),
        ("LlamaTokenizerFast", "qwen2"),
        ("GPT2Tokenizer", "llama"),
        ("Qwen2Tokenizer", "qwen2"),
    ],
)
def test_ids_and_text_are_those_of_the_file(tmp_path, build, label, model_type):
    tokenizer = saved(tmp_path, build(), label, model_type, legacy=True)
    reference = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    ids = tokenizer.encode(TEXT)
    assert ids == reference.encode(TEXT).ids and tokenizer.token_table() == reference.get_vocab()
    assert tokenizer.detokenizer([BOS]).push(ids[1:]) == TEXT.replace("</s>", "")


@pytest.mark.parametrize(("legacy", "after"), [(True, "▁a"), (False, "a")])
def test_the_first_form_of_llama_2s_file_follows_the_legacy_setting(tmp_path, legacy, after):
    hf = metaspace()
    hf.backend_tokenizer.pre_tokenizer = None
    hf.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer = saved(tmp_path, hf, "LlamaTokenizer", legacy=legacy)
    assert tokenizer.encode("b</s>a")[-2:] == [EOS, tokenizer.token_table()[after]]
