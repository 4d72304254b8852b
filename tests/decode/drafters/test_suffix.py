import collections

import numpy as np
import pytest
from hypothesis import given

from specjax.decode.drafters.suffix import Suffix
from specjax.errors import DrafterError
from tests.decode.lookups import drafts, matches, prefixes, seeded, texts

SUFFIX = Suffix(length=6, nodes=10, matches=5, min_match=2, max_match=6, min_probability=0.06)


def probabilities(text):
    found, total = matches(text, SUFFIX.min_match, SUFFIX.max_match)[: SUFFIX.matches], collections.Counter()
    for length, place in found:
        probability = 4**length / sum(4**other for other, _ in found)
        for grown, path in enumerate(prefixes(text, place, SUFFIX.length), length):
            probability *= grown / (grown + 3)
            total[path] += probability
    return total


@seeded
@given(texts)
def test_keeps_the_likeliest_nodes_of_the_trie_best_first(text):
    paths, expected = drafts(SUFFIX, text), probabilities(text)
    best = sorted((p for p in expected.values() if p > SUFFIX.min_probability), reverse=True)[: SUFFIX.size - 1]
    assert len(set(paths)) == len(paths)
    assert [expected[path] for path in paths] == pytest.approx(best, rel=1e-5)


def test_branches_where_continuations_differ_and_ranks_the_commoner_first():
    paths = drafts(SUFFIX, [1, 2, 3, 4, 10, 1, 2, 3, 4, 11, 1, 2, 3, 5, 12, 1, 2])
    assert paths[:3] == [(3,), (3, 4), (3, 5)]


def test_weaker_matches_give_shorter_drafts():
    source = list(range(20))
    assert [len(drafts(SUFFIX, [*source, *source[:length]])) for length in (0, 1, 2, 6)] == [0, 0, 4, 6]


def test_finds_a_match_at_the_far_end_of_a_long_row():
    text = np.random.default_rng(0).integers(50_000, size=2**17).tolist()
    text[-6:] = text[:6]
    assert drafts(SUFFIX, text, width=2**17)[-1] == tuple(text[6:12])


def test_a_buffer_may_have_fewer_places_than_matches_are_followed():
    assert drafts(SUFFIX, [7, 7, 7], width=4)[:2] == [(7,), (7, 7)]


@pytest.mark.parametrize("drafter", [Suffix(), Suffix(32, 256, 8), Suffix(5, 6, 1), Suffix(3, 97, 32)])
def test_smaller_forms_shrink_and_end(drafter):
    while smaller := drafter.smaller():
        assert smaller.size < drafter.size
        drafter = smaller
    assert drafter.depth == 1


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"length": 33}, "depth"),
        ({"nodes": 16}, "tree size"),
        ({"matches": 1}, "tree size"),
        ({"matches": 0}, "number of matches"),
        ({"min_match": 17}, "min_match"),
        ({"min_probability": float("nan")}, "min_probability"),
    ],
)
def test_refuses_bad_settings(settings, named):
    with pytest.raises(DrafterError, match=named):
        Suffix(**settings)
