"""The choice of speculation levels against made-up devices, whose levels have stated costs. No clock is read."""

import collections
import dataclasses
import statistics

import pytest

from specjax.decode import DynamicTree
from specjax.decode.drafters.draft_model import DraftModel
from specjax.decode.drafters.suffix import Suffix
from specjax.engine.executor.compiler import Program
from specjax.engine.scheduler.forecast import ShadowLookup, hits_of_rounds
from specjax.kernels import device
from tests.engine.simulated import Engine, Machine, answer

CPU = Machine("cpu", step=0.032, per_node=0.35, drafting=0.1)
GPU = Machine("gpu", step=0.004, per_node=0.003, drafting=0.25)
DEARER_THAN_GUESSED = Machine("gpu", step=0.004, per_node=0.02, drafting=0.6)
MACHINES = [CPU, GPU, DEARER_THAN_GUESSED]
LOOKUP, HEAD = Suffix(), DraftModel(DynamicTree(8, 10, 32), None)


@pytest.fixture
def engine(monkeypatch):
    def make(machine, *arguments, **options):
        monkeypatch.setattr(device, "_read", lambda: device.DeviceProfile(machine.platform, "made up"))
        return Engine(machine, *arguments, **options)

    return make


def easy(seed, length=256):
    """For either kind of drafter."""
    return answer(seed, length, copied=[(length // 8, length)])


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("drafter", [LOOKUP, HEAD])
def test_no_request_is_slower_than_plain_whatever_came_before_it(engine, machine, drafter):
    llm = engine(machine, drafter)
    assert min(llm.speed(answer(seed, 256)) for seed in range(3)) > 0.97
    assert max(llm.speed(easy(seed)) for seed in range(10)) > 1.2
    assert min(llm.speed(answer(seed, 256)) for seed in range(3)) > 0.97


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("drafter", [LOOKUP, HEAD])
def test_nor_are_short_answers_that_end_without_warning(engine, machine, drafter):
    llm = engine(machine, drafter)
    for seed in range(5):
        llm.speed(easy(seed))
    assert statistics.harmonic_mean(llm.speed(answer(seed, 30), burst=0.04) for seed in range(40)) > 0.97


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("machine", "chance"), [(GPU, 0.8), (GPU, 0.5), (GPU, 0), (DEARER_THAN_GUESSED, 0.7)])
def test_it_comes_within_five_percent_of_the_best_level(engine, machine, chance, seed):
    llm = engine(machine, HEAD)
    speeds = [
        sum(chance**depth for depth in range(form.depth + 1))
        / (1 + machine.drafting + machine.per_node * (form.size - 1))
        for form in llm.levels.drafters[:2]
    ]
    assert llm.speed(answer(seed, 20_000, chance)) > 0.95 * max(*speeds, 1)


def test_retries_grow_rarer_and_speculation_comes_back_when_it_pays(engine):
    llm = engine(GPU, HEAD)
    llm.speed(answer(0, 4000))
    drafted = [level != llm.levels.plain for level in llm.history]
    assert sum(drafted[: len(drafted) // 2]) > sum(drafted[len(drafted) // 2 :]) > 0
    llm.speed(answer(1, 10_000, 0.9))
    assert collections.Counter(llm.history[-10:]).most_common(1)[0][0] == 0


def test_a_drafter_that_is_slow_to_catch_up_is_tried_rarely_and_still_comes_back(engine):
    llm = engine(Machine("gpu", step=0.005, per_node=0.003, drafting=0.25, catch_up=0.2), HEAD)
    assert llm.speed(answer(0, 40_000)) > 0.97
    assert llm.speed(answer(1, 40_000, 0.85)) > 2


def test_a_report_that_is_read_late_does_not_count_against_the_drafter(engine):
    llm = engine(GPU, HEAD)
    llm.speed(answer(0, 1000, 0.8))
    llm.stall = 600
    assert min(llm.speed(answer(seed, 256, 0.8)) for seed in (1, 2)) > 2


def test_nor_does_a_long_context_that_slows_every_level(engine):
    llm = engine(GPU, HEAD)
    llm.speed(answer(0, 1000, 0.8))
    llm.machine = llm._plain.machine = dataclasses.replace(GPU, step=10 * GPU.step)
    assert min(llm.speed(answer(seed, 256, 0.8)) for seed in (1, 2)) > 2


def test_a_lookup_that_would_find_nothing_is_never_tried_on_a_cpu(engine):
    llm = engine(CPU, LOOKUP)
    llm.speed(answer(0, 4096))
    assert set(llm.history) == {llm.levels.plain}


@pytest.mark.parametrize(("machine", "drafter"), [(CPU, LOOKUP), (CPU, HEAD), (GPU, LOOKUP)])
def test_a_short_job_compiles_plain_decoding_alone_and_a_long_queue_pays_for_more(engine, machine, drafter):
    llm = engine(machine, drafter, warm=False)
    assert llm.speed(easy(0)) == pytest.approx(1, abs=0.005)
    assert set(llm.history) == {llm.levels.plain} and not llm.compiled
    queue = [easy(seed) for seed in range(1, 250)]
    speeds = [llm.speed(each, waiting=queue[number + 1 :]) for number, each in enumerate(queue[:30])]
    assert llm.compiled and speeds[-1] > 1.2


def test_a_head_on_a_gpu_drafts_from_the_first_token_until_plain_decoding_is_worth_its_compile(engine):
    llm = engine(GPU, HEAD, warm=False)
    assert llm.speed(answer(0, 256, 0.8)) > 2.5 and not llm.compiled
    llm.speed(answer(1, 30_000))
    assert Program("burst", 1, llm.levels.plain) in llm.compiled and llm.speed(answer(2, 256)) > 0.97


def test_rows_with_nothing_to_draft_leave_their_nodes_to_the_others(engine):
    llm = engine(Machine("gpu", step=0.008, per_node=0.003, drafting=0.02), LOOKUP, 64)
    speed = llm.speed(*(easy(row, 1200) if row % 4 == 0 else answer(row, 1200) for row in range(64)))
    assert llm.levels.packed_nodes(64, llm.history[-2]) and speed > 1.2


def test_the_shadow_follows_the_longest_match_and_what_it_is_given():
    tokens = [1, 2, 3, 4, 9, 2, 8, 1, 2, 3, 4, 7, 5, 6]
    assert ShadowLookup((), 1).hits(tokens, 7) == [False, True, True, True, False, False, False]
    shadow = ShadowLookup((7, 5, 6), 2)
    assert shadow.hits(tokens[:10], 3) + shadow.hits(tokens, 4) == [False, False, True, True, False, False, True]


def test_the_targets_token_is_a_hit_only_after_a_full_path():
    assert hits_of_rounds([1, 1, 0, 1, 0, 0], depth=2) == [True, True, True, True, False, False]
