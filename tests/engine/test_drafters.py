"""From descriptions and files to drafters, and the pairs that are refused."""

import json
import shutil
from pathlib import Path

import pytest

from specjax import LLM, DrafterConfig, SamplingParams, SpecjaxError, load_drafter
from specjax.checkpoint.folder import open_checkpoint
from specjax.decode import DynamicTree, StaticTree
from specjax.engine.setup.drafters import build_drafter
from specjax.model.loading.kinds import _holds_a_target, head_kind, load_model
from specjax.text.tokenizer import Tokenizer
from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import byte_level, metaspace

GOLDEN = Path(__file__).parents[1] / "golden"
LLAMA = min(path.parent for path in (GOLDEN / "llama").glob("*/model.safetensors"))
HEADS = sorted(
    path.parent
    for kind in ("eagle", "medusa", "dflash")
    for path in (GOLDEN / kind).glob("*/config.json")
    if path.parent.name != "target"
)


def build(text, target=None):
    return load_drafter(DrafterConfig.parse(text), target or load_model(LLAMA, "float32"))


@pytest.mark.parametrize(
    ("text", "kind", "size", "depth"),
    [
        ("ngram,depth=3", "NGram", 4, 3),
        ("suffix", "Suffix", 32, 16),
        ("suffix,tree_size=8", "Suffix", 8, 4),
        ("suffix,tree_size=256", "Suffix", 256, 16),
        ("self,depth=3,selection=snapkv", "Sparse", 4, 3),
        (f"{LLAMA}", "DraftModel", 5, 4),
        (f"{LLAMA},tree-size=12", "DraftModel", 12, 4),
        (f"{LLAMA},budget=64", "Sparse", 5, 4),
        (f"{LLAMA},depth=2,lookup=ngram,min_match=3", "Combined", 11, 8),
        ("examples.bigram_drafter:create", "Bigram", 4, 3),
    ],
)
def test_a_description_gives_its_drafter(text, kind, size, depth):
    drafter = build(text)
    assert (type(drafter).__name__, drafter.size, drafter.depth) == (kind, size, depth)


def test_settings_give_the_shape():
    assert build("self,depth=5,top_k=3,tree_size=20").shape == DynamicTree(5, 3, 20)
    assert build("self,choices=[[0],[1],[0,0]]").shape == StaticTree([[0], [1], [0, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ngram,top_k=2", "NGram has no use for top_k"),
        ("self,choices=[[0]],depth=2", "no use for depth"),
        ("self,window=9", "no use for window"),
        ("self,deep=2", "no setting 'deep'"),
        ("self,depth=many", "depth must be an integer"),
        ("self,top_k=1,tree_size=9", "tree size must be"),
        ("self,lookup=self", "lookup must be"),
        ("no_such_module:create", "Cannot import"),
        ("builtins:str", "not a specjax.decode.Drafter"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(text, message):
    with pytest.raises(SpecjaxError, match=message):
        build(text)


@pytest.mark.parametrize("folder", HEADS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_each_head_is_recognised_and_refuses_another_target(folder):
    assert head_kind(open_checkpoint(folder)).lower() == folder.parent.name
    with pytest.raises(SpecjaxError, match=r"\b\d+\b.*\b72\b"):
        build(str(folder), tiny_model(hidden_size=72))


@pytest.mark.parametrize("kind", ["eagle", "medusa"])
def test_a_target_and_its_head_load_from_one_checkpoint_and_a_head_alone_is_no_model(kind):
    folders = {_holds_a_target(open_checkpoint(f)): f for f in HEADS if f.parent.name == kind}
    llm = LLM(folders[True], folders[True], max_model_len=32)
    assert type(llm._runner.speculator.drafter).__name__.lower() == kind
    with pytest.raises(SpecjaxError, match="pass it as the drafter"):
        LLM(folders[False])


def test_different_token_tables_are_refused_even_at_equal_size(tmp_path):
    folder = shutil.copytree(LLAMA, tmp_path / "drafter")
    metaspace().save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["vocab_size"] == load_model(LLAMA).config.vocab_size
    with pytest.raises(SpecjaxError, match="tokenizer differs"):
        build_drafter(folder, load_model(LLAMA), Tokenizer(byte_level()))


def test_without_tokenizers_a_very_different_vocabulary_is_refused():
    with pytest.raises(SpecjaxError, match="2000 tokens and the target one of 32"):
        LLM(tiny_model(), tiny_model(vocab_size=2000))


@pytest.mark.slow
def test_a_drafter_whose_embedding_is_padded_less_still_drafts(make_llm, model):
    """The other direction, and a drafter with fewer positions, are in the tests of the pure `generate`."""
    drafter = tiny_model(vocab_size=300)
    drafter.layers, drafter.norm = model.layers, model.norm
    for name in ("embedding", "head"):
        getattr(drafter, name).weight.set_value(getattr(model, name).weight[:300])
    params = SamplingParams(seed=0, max_tokens=100, ignore_eos=True)
    [result], [plain] = (make_llm(spec).generate([[310, 5]], params) for spec in (drafter, None))
    assert result.token_ids == plain.token_ids
    assert max(result.token_ids) >= 300 and result.stats.accepted > 10
