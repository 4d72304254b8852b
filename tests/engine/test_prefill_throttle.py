"""The real scheduler over a stand-in for the device, whose work moves a clock of the test's own."""

import itertools
import random

import pytest

from specjax import LLM, ConfigError
from specjax.engine.scheduler.prefill_throttle import ALLOWANCE, PrefillThrottle
from specjax.engine.scheduler.scheduler import Scheduler
from tests.engine.test_fairness import bursts_of_four_rounds  # noqa: F401
from tests.engine.test_page_accounting import Device, request
from tests.tiny_models import tiny_model

SHARE = 0.15
BURST_SECONDS = 0.125  # the stream then outlasts the test
CHUNK_SECONDS = 0.5


class TimedDevice(Device):
    now = 0.0
    prefilling = 0.0

    def prefill(self, slots, width, until):
        seconds = CHUNK_SECONDS * len(slots) * width / self.brief_prefill
        self.now += seconds
        self.prefilling += seconds
        return super().prefill(slots, width, until)

    def burst(self, *arguments):
        self.now += BURST_SECONDS
        return super().burst(*arguments)


def share_of_prefill(flooders, reader=("reader", "user"), *, share=SHARE, after=4 * ALLOWANCE, until=30):
    """Each flooder sends its next long prompt when the last is answered, while the reader streams."""
    device = TimedDevice(random.Random(0), {None: 1000})
    scheduler = Scheduler(device, PrefillThrottle(share, lambda: device.now))
    names = itertools.count()
    scheduler.add([request([0], 4000, group=(*reader, "call"), streaming=True)])
    sent = {}
    before = None
    while device.now < until:
        for index, flooder in enumerate(flooders):
            if index not in sent or sent[index].done:
                name = next(names)
                sent[index] = request([name] * 1000, 1, salt=None, group=(*flooder(name), name))
                scheduler.add([sent[index]])
        if before is None and device.now >= after:
            before = device.now, device.prefilling
        scheduler.step()
    return (device.prefilling - before[1]) / (device.now - before[0])


@pytest.mark.parametrize(
    "flooders",
    [
        [lambda _: ("flood", "user")] * 3,
        [lambda name: ("flood", name)] * 3,
        [lambda _: ("reader", "another user")],
        [lambda _: ("one", "user"), lambda _: ("two", "user")],
    ],
    ids=["one client", "users that it makes up", "a user behind the same proxy", "two clients"],
)
def test_a_flood_gets_its_share_of_the_time_and_no_more(flooders):
    assert SHARE / 2 < share_of_prefill(flooders) <= SHARE


def test_nothing_is_held_back_for_a_clients_own_streams_within_the_allowance_or_when_it_is_off():
    flood = [lambda _: ("flood", "user")]
    assert share_of_prefill(flood, ("flood", "user")) > 0.7
    assert share_of_prefill(flood, after=0, until=ALLOWANCE) > 0.7
    assert share_of_prefill(flood, share=1) > 0.7


def test_two_heavy_clients_do_not_hold_each_other_back():
    now = [0.0]
    throttle = PrefillThrottle(SHARE, lambda: now[0])
    for group in [("a", 0), ("b", 0)] * 3:
        throttle.begin_step()
        throttle.note_prefill(group, 128)
        now[0] += ALLOWANCE
        throttle.end_step()
    assert throttle.holds_back(("a", 1), [("c", 0)]) and not throttle.holds_back(("a", 1), [("b", 1)])


@pytest.mark.parametrize("share", [0, 15, "0.5", float("nan")])
def test_a_share_must_be_above_0_and_at_most_1(share):
    with pytest.raises(ConfigError, match="max_prefill_share"):
        LLM(tiny_model(), max_prefill_share=share)
