"""The controller against a made-up device, whose levels have stated costs. No clock is read."""

import collections

import numpy as np
import pytest

from specjax.engine.scheduler.adaptive_controller import AdaptiveController

COSTS = (0.009, 0.007, 0.006, 0.005)  # seconds a round; the last level is plain
CALL = 0.005  # seconds a burst


def warm_controller():
    controller = AdaptiveController(range(len(COSTS)))
    for level in range(len(COSTS)):
        controller.note_compiled(level, seconds=10)
    return controller


def drive(controller, tokens_per_round, total, seed=0, catch_up=0, costs=COSTS):
    """The speed relative to plain decoding, and the level of each burst."""
    random, tokens, seconds, levels = np.random.default_rng(seed), 0, 0, []
    while tokens < total:
        level, rounds = controller.choose(0.4)
        rounds = min(rounds, 64)
        emitted = rounds + random.poisson(rounds * (tokens_per_round[level] - 1))
        waking = catch_up if levels[-1:] == [3] and level != 3 else 0
        controller.record(
            level, rounds=rounds, tokens_per_row=emitted, seconds=rounds * costs[level], setup_seconds=CALL + waking
        )
        tokens, seconds = tokens + emitted, seconds + waking + CALL + rounds * costs[level]
        levels.append(level)
    return tokens / seconds * (costs[-1] + CALL / 64), levels


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("tokens_per_round", [(1, 1, 1, 1), (5, 3, 2, 1), (2.1, 2.1, 1.4, 1), (1.5, 1.5, 1.5, 1)])
def test_it_comes_within_five_percent_of_the_best_level(tokens_per_round, seed):
    best = max(np.divide(tokens_per_round, COSTS)) * COSTS[-1]
    assert drive(warm_controller(), tokens_per_round, 20_000, seed)[0] > 0.95 * best


def test_retries_grow_rarer_and_speculation_comes_back_when_it_pays():
    controller = warm_controller()
    _, early = drive(controller, (1, 1, 1, 1), 1000)
    _, late = drive(controller, (1, 1, 1, 1), 1000)
    assert sum(level != 3 for level in early) > 2 * sum(level != 3 for level in late) > 0
    _, levels = drive(controller, (5, 3, 2, 1), 10_000)
    assert collections.Counter(levels[-10:]).most_common(1)[0][0] == 0


def test_a_drafter_that_is_slow_to_catch_up_is_tried_rarely_and_still_comes_back():
    controller = warm_controller()
    assert drive(controller, (1, 1, 1, 1), 40_000, catch_up=0.2)[0] > 0.95
    assert drive(controller, (5, 3, 2, 1), 40_000, catch_up=0.2)[0] > 2


def test_a_round_as_dear_as_on_a_cpu_is_paid_back_within_a_few_thousand_tokens():
    assert drive(warm_controller(), (1, 1, 1, 1), 4096, costs=(0.62, 0.17, 0.08, 0.036))[0] > 0.96


def test_a_short_job_compiles_no_second_level():
    controller = AdaptiveController(range(len(COSTS)))
    controller.note_compiled(0, seconds=10)
    assert set(drive(controller, (1, 1, 1, 1), 1000)[1]) == {0}
    assert 3 in drive(controller, (1, 1, 1, 1), 1000)[1]
