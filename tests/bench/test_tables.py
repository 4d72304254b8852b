import pytest

from specjax.bench.results.recommend import modelled_tokens, recommend
from specjax.bench.results.summary import fastest, repeated_4_grams, summarise
from specjax.bench.workloads.contexts import make_prompts
from specjax.decode.drafters.ngram import NGram
from specjax.decode.drafters.sparse import Sparse
from specjax.decode.drafting.shapes import DynamicTree, StaticTree


def test_the_model_of_acceptance():
    second = 0.7 / 2**2.6
    assert modelled_tokens(NGram(2)) == modelled_tokens(Sparse(StaticTree.chain(2))) == pytest.approx(1 + 0.7 + 0.49)
    assert modelled_tokens(Sparse(DynamicTree(2, 3, 4))) == pytest.approx(1 + 0.7 + 0.49 + second)


@pytest.mark.parametrize(
    ("acceptance", "cost", "use"),
    [("simulated", 1, "16 nodes"), ("measured", 1, "4 nodes"), ("measured", 9, "plain decoding")],
)
def test_forced_acceptance_never_decides_the_tree(acceptance, cost, use):
    shared = {"backend": "xla", "batch": 1, "context": 8, "temperature": 0, "drafter": "d", "acceptance": acceptance}
    rows = [
        shared | {"nodes": nodes, "plain_steps": cost * steps, "tokens_per_round": 3, "modelled_tokens": modelled}
        for nodes, steps, modelled in [(4, 1.1, 2), (16, 1.2, 3), (64, 2, 3.5)]
    ]
    assert [row["use"] for row in recommend([*rows, {"error": "none left"}])] == [use]


def turn(drafter, question, seconds, digest="same", **changes):
    where = {"question": question, "category": "abc"[question], "turn": 1, "temperature": 0, "seed": 0}
    result = {"tokens": 12, "rounds": 4, "seconds": seconds, "digest": digest, "should_match": drafter != "plain"}
    return {"drafter": drafter, "nodes": 1, "acceptance": None} | where | result | changes


def test_speed_up_counts_only_turns_that_both_answered():
    turns = [turn("plain", 0, 4), turn("d", 0, 1), turn("plain", 1, 2), turn("d", 1, 1, "other")]
    summary = summarise([*turns, turn("plain", 2, 1, error="none left"), turn("d", 2, 100)])
    own = {row["category"]: row for row in summary if row["drafter"] == "d"}
    assert {name: (row["speedup"], row["mismatches"]) for name, row in own.items()} == {
        "overall": (3, 1),
        "a": (4, 0),
        "b": (2, 1),
    }
    assert (own["overall"]["tokens_per_round"], own["overall"]["sd_over_questions"]) == (3, pytest.approx(2**0.5))
    assert [row["drafter"] for row in fastest(summary)] == ["d"]


def test_rows_that_share_a_document_keep_its_first_token_and_start_apart():
    prompts = make_prompts([list(range(10)), [7, 8, 9]], 10, batch=4, context=3)
    assert prompts.tolist() == [[0, 1, 2], [7, 8, 9], [0, 4, 5], [7, 8, 9]]


def test_repeats_are_counted_within_each_answer():
    answers = [[1, 2, 3, 4] * 3, [1, 2, 3, 4, 5], [7]]
    turns = [turn("plain", n, 1, tokens=len(ids), repeats=repeated_4_grams(ids)) for n, ids in enumerate(answers)]
    assert summarise(turns)[0]["repeated_share"] == 5 / 11
