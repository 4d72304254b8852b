import pytest

from specjax.model.checkpoint.export import export_llama
from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import EOS, byte_level


@pytest.fixture(scope="session")
def model():
    return tiny_model(vocab_size=320, max_positions=192, eos_token_ids=(EOS, 7))


@pytest.fixture(scope="session")
def target(model, tmp_path_factory):
    """The model as a folder, with a tokenizer."""
    folder = tmp_path_factory.mktemp("target")
    export_llama(model, folder)
    byte_level().save_pretrained(folder)
    return folder
