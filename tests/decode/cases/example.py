from examples.bigram_drafter import Bigram
from tests.decode.cases import Case
from tests.tiny_models import tiny_model

CASES = [Case("example", lambda: (tiny_model(vocab_size=4), Bigram()))]
