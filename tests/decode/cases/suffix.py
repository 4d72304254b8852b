from specjax.decode.drafters.suffix import Suffix
from tests.decode.cases import Case
from tests.tiny_models import tiny_model

CASES = [Case("suffix", lambda: (tiny_model(vocab_size=4), Suffix(length=4, nodes=12, max_match=6)), branches=True)]
