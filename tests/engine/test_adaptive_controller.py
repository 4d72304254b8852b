"""The pacer against a made-up device, whose gears have stated costs. No clock is read."""

import collections

import numpy as np
import pytest

from specjax.engine.scheduler.adaptive_controller import Pacer

COSTS = (0.009, 0.007, 0.006, 0.005)  # seconds a round; the last gear is plain
CALL = 0.005  # seconds a burst


def warm_pacer():
    pacer = Pacer(range(len(COSTS)))
    for gear in range(len(COSTS)):
        pacer.note_compiled(gear, seconds=10)
    return pacer


def drive(pacer, tokens_per_round, total, seed=0, catch_up=0, costs=COSTS):
    """The speed relative to plain decoding, and the gear of each burst."""
    random, tokens, seconds, gears = np.random.default_rng(seed), 0, 0, []
    while tokens < total:
        gear, rounds = pacer.choose(0.4)
        rounds = min(rounds, 64)
        emitted = rounds + random.poisson(rounds * (tokens_per_round[gear] - 1))
        waking = catch_up if gears[-1:] == [3] and gear != 3 else 0
        pacer.record(
            gear, rounds=rounds, tokens_per_row=emitted, seconds=rounds * costs[gear], setup_seconds=CALL + waking
        )
        tokens, seconds = tokens + emitted, seconds + waking + CALL + rounds * costs[gear]
        gears.append(gear)
    return tokens / seconds * (costs[-1] + CALL / 64), gears


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("tokens_per_round", [(1, 1, 1, 1), (5, 3, 2, 1), (2.1, 2.1, 1.4, 1), (1.5, 1.5, 1.5, 1)])
def test_it_comes_within_five_percent_of_the_best_gear(tokens_per_round, seed):
    best = max(np.divide(tokens_per_round, COSTS)) * COSTS[-1]
    assert drive(warm_pacer(), tokens_per_round, 20_000, seed)[0] > 0.95 * best


def test_retries_grow_rarer_and_speculation_comes_back_when_it_pays():
    pacer = warm_pacer()
    _, early = drive(pacer, (1, 1, 1, 1), 1000)
    _, late = drive(pacer, (1, 1, 1, 1), 1000)
    assert sum(gear != 3 for gear in early) > 2 * sum(gear != 3 for gear in late) > 0
    _, gears = drive(pacer, (5, 3, 2, 1), 10_000)
    assert collections.Counter(gears[-10:]).most_common(1)[0][0] == 0


def test_a_drafter_that_is_slow_to_catch_up_is_tried_rarely_and_still_comes_back():
    pacer = warm_pacer()
    assert drive(pacer, (1, 1, 1, 1), 40_000, catch_up=0.2)[0] > 0.95
    assert drive(pacer, (5, 3, 2, 1), 40_000, catch_up=0.2)[0] > 2


def test_a_round_as_dear_as_on_a_cpu_is_paid_back_within_a_few_thousand_tokens():
    assert drive(warm_pacer(), (1, 1, 1, 1), 4096, costs=(0.62, 0.17, 0.08, 0.036))[0] > 0.96


def test_a_short_job_compiles_no_second_gear():
    pacer = Pacer(range(len(COSTS)))
    pacer.note_compiled(0, seconds=10)
    assert set(drive(pacer, (1, 1, 1, 1), 1000)[1]) == {0}
    assert 3 in drive(pacer, (1, 1, 1, 1), 1000)[1]
