import threading

import pytest

from specjax import LLM
from specjax.engine.scheduler.scheduler import Scheduler
from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import EOS, byte_level


@pytest.fixture
def llm(monkeypatch):
    """A real engine, which is held up before it compiles anything."""
    monkeypatch.setattr(Scheduler, "step", lambda _: threading.Event().wait(0.01))
    return LLM(tiny_model(vocab_size=320, eos_token_ids=(EOS,)), tokenizer=byte_level(), max_model_len=64)
