import pytest

from specjax.grammar import GrammarCompiler
from tests.grammar_walks import compile_with
from tests.tiny_tokenizers import EOS, byte_level


@pytest.fixture(scope="session")
def tokenizer():
    return byte_level(400).backend_tokenizer


@pytest.fixture(scope="session")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, 400, [EOS])


@pytest.fixture(scope="session")
def compiled(tokenizer):
    return compile_with(tokenizer, 400)
