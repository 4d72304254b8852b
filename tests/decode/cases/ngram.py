from specjax.decode import NGram
from tests.decode.cases import Case
from tests.tiny_models import tiny_model

# With so few tokens, text repeats itself by chance.
CASES = [Case("ngram", lambda: (tiny_model(vocab_size=4), NGram(length=4, min_match=1)))]
