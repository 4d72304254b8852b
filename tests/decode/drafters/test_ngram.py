import pytest
from hypothesis import given

from specjax.decode import NGram
from specjax.errors import DrafterError
from tests.decode.lookups import drafts, matches, prefixes, seeded, texts


@seeded
@given(texts)
def test_copies_what_followed_the_longest_and_latest_match(text):
    found = matches(text, 2, 4)
    assert drafts(NGram(5, 2, 4), text) == (prefixes(text, found[0][1], 5) if found else [])


@pytest.mark.parametrize("settings", [{"length": 0}, {"min_match": 5}, {"max_match": 33}, {"length": 2.0}])
def test_refuses_bad_settings(settings):
    with pytest.raises(DrafterError, match="must be an integer"):
        NGram(**settings)
