"""Who runs when, counted in steps of the real scheduler over a stand-in for the device."""

import collections
import random

import pytest

from specjax import GenerationError, SamplingParams
from specjax.engine.requests.loras import Adapter
from specjax.engine.scheduler.adaptive_controller import AdaptiveController, Choice
from specjax.engine.scheduler.fairness import FairQueue, Shares
from specjax.engine.scheduler.scheduler import Scheduler
from tests.engine.test_page_accounting import Device, request, step

SLOTS = 4
SOON = 6  # steps


@pytest.fixture(autouse=True)
def bursts_of_four_rounds(monkeypatch):
    """The controller goes by the clock."""
    monkeypatch.setattr(AdaptiveController, "choose", lambda *_: Choice(0, 4))


def engine(pages=1000, seed=0):
    return Scheduler(Device(random.Random(seed), {None: pages}))


def submit(scheduler, group, count, new, length=10, **fields):
    """Prompts that share no page."""
    names = [random.Random(f"{group} {index}").randrange(2**30) for index in range(count)]
    requests = [request([name] * length, new, group=group, streaming=True, **fields) for name in names]
    scheduler.add(requests)
    return requests


def steps_until_done(scheduler, requests):
    steps = 0
    while not all(each.done for each in requests):
        scheduler.step()
        steps += 1
        assert steps < 20_000
    return steps


def running_by_group(scheduler, depth=1):
    return collections.Counter(each.group[depth - 1] for each in scheduler.kv_manager.running)


@pytest.mark.parametrize("new", [1, 2000])
@pytest.mark.parametrize(("pages", "length"), [(1000, 10), (21, 300)], ids=["no slot", "no page"])
def test_a_newcomer_starts_soon_behind_128_long_samples(pages, length, new):
    scheduler = engine(pages)
    submit(scheduler, ("many",), 128, 1000, length)
    step(scheduler, 20)
    [newcomer] = submit(scheduler, ("one",), 1, min(new, 1000), length)
    step(scheduler, SOON)
    assert newcomer.output.tokens and newcomer.done == (new == 1)


def test_two_requests_halve_the_batch_and_then_leave_each_other_alone():
    scheduler = engine()
    first = submit(scheduler, ("a",), 16, 500)
    step(scheduler, 5)
    second = submit(scheduler, ("b",), 16, 500)
    step(scheduler, 2)
    assert running_by_group(scheduler) == {"a": 2, "b": 2}
    steps_until_done(scheduler, first + second)
    assert scheduler.metrics().preemptions == 2


def test_a_client_gains_nothing_by_many_requests_and_its_own_newcomer_takes_from_its_own_share():
    scheduler = engine()
    submit(scheduler, ("modest", "list"), 20, 3000)
    for number in range(30):
        submit(scheduler, ("greedy", number), 1, 3000)
    step(scheduler, 3)
    assert running_by_group(scheduler) == {"greedy": 2, "modest": 2}
    submit(scheduler, ("modest", "late"), 1, 3000)
    step(scheduler, 2)
    assert running_by_group(scheduler, 2) == {0: 1, 1: 1, "list": 1, "late": 1}


def test_with_more_requests_than_slots_they_take_turns_as_samples_end():
    scheduler = engine()
    others = [submit(scheduler, (number,), 32, 100) for number in range(SLOTS)]
    step(scheduler, 2)
    steps_until_done(scheduler, submit(scheduler, ("late",), 1, 100))
    assert max(sum(each.done for each in samples) for samples in others) <= 3
    assert scheduler.metrics().preemptions == 0


def test_a_brief_request_borrows_a_seat_and_a_flood_of_them_stops_nobody():
    scheduler = engine()
    long = [submit(scheduler, (number,), 1, 1000)[0] for number in range(SLOTS)]
    step(scheduler, 10)
    assert steps_until_done(scheduler, submit(scheduler, ("brief",), 1, 1)) <= SOON
    flood = submit(scheduler, ("flood",), 2000, 1)
    steps_until_done(scheduler, long)
    assert sum(each.done for each in flood) < 2000
    assert scheduler.metrics().preemptions <= SLOTS * 1000 // 32


def test_when_pages_run_out_the_request_with_most_pays_and_not_the_newest():
    scheduler = engine(pages=20)
    submit(scheduler, ("many",), 3, 600)
    step(scheduler, 2)
    [late] = submit(scheduler, ("late",), 1, 600)
    step(scheduler, 1)
    while not late.done:
        assert late in scheduler.kv_manager.running
        scheduler.step()
    assert scheduler.metrics().preemptions > 0


def test_a_list_of_short_prompts_does_not_keep_a_long_one_from_its_prefill():
    scheduler = engine()
    short = submit(scheduler, ("list",), 128, 1, length=500)
    steps_until_done(scheduler, submit(scheduler, ("long",), 1, 1, length=1000))
    assert sum(each.done for each in short) < 16


def test_one_list_keeps_the_batch_full_starts_in_order_and_is_never_preempted():
    scheduler = engine()
    chance = random.Random(0)
    requests = [request([number], chance.choice([1, 20, 300]), group=("list",)) for number in range(200)]
    scheduler.add(requests)
    started = {}
    take = scheduler.kv_manager.take
    scheduler.kv_manager.take = lambda each: started.setdefault(each, take(each))
    while not scheduler.idle:
        before = sum(each.done for each in requests)
        scheduler.step()
        assert len(started) == min(before + SLOTS, len(requests))
    assert list(started) == requests and scheduler.metrics().preemptions == 0


@pytest.mark.parametrize("seed", range(30))
def test_any_crowd_ends_with_the_pool_whole_and_few_preemptions(seed):
    chance = random.Random(seed)
    scheduler = engine(chance.choice([20, 30, 200]), seed)
    texts = [chance.choices(range(32), k=800) for _ in range(3)]
    requests = []
    for number in range(12):
        group = (*chance.choices("ab", k=chance.randrange(3)), number)
        prompt = chance.choice(texts)[: chance.choice([1, 65, 200, 800])]
        new = chance.choice([1, 30, 300])
        salt = chance.choice([b"", b"other", None])
        samples = [request(prompt, new, salt, group=group) for _ in range(chance.choice([1, 1, 6]))]
        scheduler.add(samples)
        requests += samples
        step(scheduler, chance.choice([0, 1, 10]))
    steps_until_done(scheduler, requests)
    device = scheduler.runner
    assert all(each.length == each.limit for each in requests)
    assert device.references == [collections.Counter(device.cached_pages[0].values())]
    assert scheduler.metrics().preemptions <= len(requests)


def test_a_failure_spares_those_that_wait_unless_it_comes_again_before_any_success():
    scheduler = engine()
    scheduler.runner.reset = scheduler.runner.references[0].clear
    requests = submit(scheduler, ("list",), 40, 100)

    def fail():
        scheduler.step()
        scheduler.restart(GenerationError("out of memory"))
        return sum(each.error is not None for each in requests)

    assert fail() == SLOTS
    steps_until_done(scheduler, requests[: 2 * SLOTS])
    assert fail() == 2 * SLOTS
    fail()
    assert scheduler.idle and requests[-1].error


@pytest.mark.parametrize("seed", range(5))
def test_shares_forget_those_that_have_left(seed):
    chance = random.Random(seed)
    members = [request([0], 1, group=tuple(chance.choices("abc", k=chance.randrange(3)))) for _ in range(30)]
    weights = {member: chance.randint(1, 3) for member in members}
    shares = Shares(weights)
    for member in chance.sample(members, len(members)):
        assert shares.most_spare() is Shares(weights).most_spare()
        shares.discard(member)
        del weights[member]
        assert shares.displaced_by(member, 1) is Shares(weights).displaced_by(member, 1)
    assert not (shares._loads or shares._members or any(shares._children))


def test_a_queue_serves_whoever_holds_least_and_equals_in_turn():
    queue = FairQueue()
    members = [request([number], 1, group=(name,)) for number, name in enumerate("aabbc")]
    for member in members:
        queue.add(member)
    held = Shares({request([9], 1, group=("a",)): 1})
    assert [each.prompt[0] for each in queue.in_order(held)] == [2, 3, 4, 0, 1]
    queue.discard(members[2])
    assert [each.prompt[0] for each in queue.in_order(held, heads=True)] == [4, 3, 0]


def test_a_priority_orders_a_clients_own_requests_and_passes_no_other_clients():
    scheduler = engine()
    sent = [("other", 9), ("own", 1), ("own", 0), ("own", -5), ("own", 1), ("own", -7), ("other", 9), ("own", 0)]
    requests = [
        submit(scheduler, (client, index), 1, 20, params=SamplingParams(priority=priority))[0]
        for index, (client, priority) in enumerate(sent)
    ]
    assert [each.group[1] for each in scheduler.requests] == [0, 6, 5, 3, 2, 7, 1, 4]
    scheduler.step()
    assert {each.group[1] for each in scheduler.kv_manager.running} == {0, 6, 5, 3}
    steps_until_done(scheduler, requests)
    assert scheduler.idle


def test_the_totals_move_while_a_request_runs_and_end_at_its_own():
    scheduler = engine()
    [running] = submit(scheduler, ("a",), 1, 500)
    step(scheduler, SOON)
    assert not running.done and 0 < scheduler.metrics().generated_tokens == len(running.output.tokens)
    steps_until_done(scheduler, [running])
    totals = scheduler.metrics()
    stats = running.output.stats
    assert (totals.generated_tokens, totals.rounds) == (500, stats.rounds)
    assert (totals.drafted, totals.accepted) == (stats.drafted, stats.accepted)


def test_every_salt_hits_a_pin_and_what_follows_it_stays_apart():
    scheduler = engine()
    pinned = [1] * 130

    def cached(prompt, salt, **fields):
        scheduler.add([each := request(prompt, 1, salt, **fields)])
        steps_until_done(scheduler, [each])
        return each.cached_tokens

    scheduler.add([pin := request(pinned, 0, pin=True)])
    steps_until_done(scheduler, [pin])
    secret = pinned + [2] * 130
    assert [cached(secret, salt) for salt in (b"", b"a", b"b", b"a", b"")] == [128, 128, 128, 256, 256]
    assert cached(secret, b"adapter", adapter=Adapter(0)) == 0
    scheduler.kv_manager.tables[0].cache.unpin_all()
    assert cached(secret, b"c") == 0


def test_nobody_waits_for_the_pages_of_another_salt():
    scheduler = engine()
    same, other = (request([1] * 2000, 1, salt, group=(salt,)) for salt in (b"a", b"b"))
    scheduler.add([request([1] * 2000, 1, b"a"), same, other])
    scheduler.step()
    assert other in scheduler.kv_manager.running and same not in scheduler.kv_manager.running
