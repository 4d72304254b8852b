"""One suite over all drafters."""

import pytest

from specjax.decode import check_drafter
from tests.decode.cases import every_case

CASES = every_case()


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=[pytest.mark.slow] * case.slow) for case in CASES]
)
def test_drafter(case):
    target, drafter = case.build()
    report = check_drafter(drafter, target, case.prompts, max_tokens=500, history_free=case.history_free)

    # Equal ids prove little unless drafts were accepted, deep in the tree and off its first branch.
    assert report.greedy_tokens_per_round > 1.3
    assert report.sampled_tokens_per_round > 1.2
    assert report.deepest_path >= min(3, drafter.depth)
    assert (report.later_branches >= 5) == case.branches
