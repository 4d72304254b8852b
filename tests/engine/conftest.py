import pytest

from specjax import LLM, DrafterConfig
from tests.tiny_models import blurred, tiny_model
from tests.tiny_tokenizers import EOS, byte_level


@pytest.fixture(scope="session")
def model():
    return tiny_model(vocab_size=320, max_positions=192, eos_token_ids=(EOS, 7))


@pytest.fixture(scope="session")
def make_llm(model):
    """Engines of one size, so that they share their programs. The pool is too small for four full rows."""
    tokenizer = byte_level()

    def make(drafter="tree", target=model, **options):
        drafter = DrafterConfig(blurred(model, 0.03), depth=3, top_k=2) if drafter == "tree" else drafter
        defaults = {"tokenizer": tokenizer, "adaptive": False, "max_num_seqs": 4, "kv_cache_tokens": 512}
        return LLM(target, drafter, **defaults | options)

    return make
