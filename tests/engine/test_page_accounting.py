"""The real scheduler over a stand-in for the device, which keeps true reference counts and compiles nothing."""

import collections
import random
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from specjax import SamplingParams
from specjax.decode import NGram, Status
from specjax.engine.executor.programs import Report
from specjax.engine.executor.runner import Runner
from specjax.engine.executor.speculation_levels import SpeculationLevels
from specjax.engine.requests.output import Output
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.scheduler import Scheduler
from specjax.engine.setup.capacity import Capacity, Window
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

WIDTHS, MARGIN = (32, 128), 5


class Device:
    chunk_width, chunk_widths, brief_prefill = Runner.chunk_width, WIDTHS, WIDTHS[-1]
    write_fsm_table = write_vectors = last_chunk = None
    drafter_has_pool, extras = True, SimpleNamespace(vector_rows=0)
    request_encoder = SimpleNamespace(vocab_size=32, row=lambda request, *offsets: request)

    def __init__(self, chance, horizon, sink_pages, spare_pages):
        self.chance, self.speculator = chance, SimpleNamespace(drafter=NGram(length=3))
        self.window = Window(sink_pages, horizon, sink_pages + pages_for(horizon + WIDTHS[-1] + MARGIN, PAGE_SIZE) + 1)
        self.capacity = Capacity(4096, 4, self.window.most_pages + spare_pages, self.window)
        self.levels, self.group_size = (
            SpeculationLevels(self.speculator.drafter, 4, adaptive=chance.random() < 0.5),
            chance.choice([1, 4]),
        )
        self.references, self.rows, self.cached_pages = collections.Counter(), {}, {}

    def admit(self, slot, request, places):
        table, cached = (
            {column: self.cached_pages[place] for column, place in enumerate(places)},
            PAGE_SIZE * len(places),
        )
        lengths = {"length": request.length, "limit": max(request.limit, request.length + 1)}
        self.rows[slot] = SimpleNamespace(table=table, cached=cached, drafted=cached, **lengths)
        self.references.update(table.values())

    def prefill(self, slots, width):
        for row in map(self.rows.get, slots):
            count = min(row.length - 1 - row.cached, width)
            self._run(row, count + 1)
            row.cached = row.drafted = row.cached + count

    def catch_up(self, slot):
        row = self.rows[slot]
        self._read(row, row.drafted)
        row.drafted = row.cached

    def burst(self, slots, bucket, level, rounds):
        report, is_paused = np.zeros((bucket, 3), np.int32), self.levels.pauses(level)
        for index, row in enumerate(map(self.rows.get, slots)):
            before = row.length
            for _ in range(rounds):
                if row.length < row.limit:
                    self._run(row, MARGIN)
                    count = min(self.chance.choice([1, self.levels.depth(level) + 1]), row.limit - row.length)
                    row.length, row.cached = row.length + count, row.cached + count
                    row.drafted = row.drafted if is_paused else row.cached
            report[index] = (
                Status.RUNNING if row.length < row.limit else Status.LENGTH,
                row.length - before,
                row.drafted,
            )
        return Report(jnp.asarray(report), jnp.asarray(np.zeros((bucket, 256, 4), np.int32))), None

    def cache_pages(self, slot, places):
        kept = {place: self.rows[slot].table[column] for column, place in enumerate(places) if place}
        self.cached_pages |= kept
        self.references.update(kept.values())

    def release(self, spans, places):
        pages = [self.cached_pages.pop(place) for place in places]
        for slot, start, stop in spans:
            table = self.rows[slot].table
            pages += [table.pop(column) for column in list(table) if start <= column < stop]
        assert collections.Counter(pages) <= self.references
        self.references -= collections.Counter(pages)

    def _run(self, row, slots):
        for column in range(max(row.table, default=-1) + 1, pages_for(row.cached + slots, PAGE_SIZE)):
            row.table[column] = page = object()
            self.references[page] = 1
        assert len(self.references) <= self.capacity.pages
        self._read(row, row.cached)

    def _read(self, row, position):
        end = pages_for(position, PAGE_SIZE)
        first = max(position - self.window.horizon, 0) // PAGE_SIZE
        assert {*range(min(self.window.sink_pages, end)), *range(first, end)} <= row.table.keys()


def request(prompt, new, salt=b"", **fields):
    params = SamplingParams()
    output = Output(params, (), None)
    return Request(prompt=prompt, params=params, seed=0, limit=len(prompt) + new, output=output, salt=salt, **fields)


def step(scheduler, most):
    for _ in range(most):
        if not scheduler.idle:
            scheduler.step()


@pytest.mark.parametrize("seed", range(40))
def test_windows_never_overrun_the_pool_read_a_freed_page_or_leak_one(seed):
    chance = random.Random(seed)
    device = Device(chance, chance.choice([1, 30, 64, 200]), chance.choice([0, 1, 2]), chance.choice([0, 1, 3, 20]))
    scheduler, texts, requests = Scheduler(device), [chance.choices(range(32), k=1500) for _ in range(2)], []
    for _ in range(8):
        prompt = chance.choice(texts)[: chance.choice([1, 64, 65, 129, 700, 1500])]
        if len(prompt) < 130 and chance.random() < 0.3:
            requests.append(request(prompt, 0, pin=True))
        else:
            new, salt = chance.choice([1, 40, 400]), chance.choice([b"", b"", None])
            requests.append(request(prompt, new, salt, streaming=chance.random() < 0.3))
        scheduler.add(requests[-1:])
        step(scheduler, chance.choice([0, 0, 1, 5, 20]))
        if chance.random() < 0.1:
            scheduler.cancel([chance.choice(requests)])
    step(scheduler, 5000)
    assert all(each.length == each.limit or each.output.finish_reason == "cancelled" for each in requests)
    assert device.references == collections.Counter(device.cached_pages.values()) and len(device.cached_pages) == len(
        scheduler.kv_manager.cache
    )


def test_of_the_pages_that_a_window_has_left_the_last_are_evicted_first():
    scheduler, document = Scheduler(Device(random.Random(0), 64, 0, 15)), list(range(32)) * 32
    for prompt in (document, [5] * 330, document):
        scheduler.add([last := request(prompt, 1)])
        step(scheduler, 100)
    assert 800 < last.cached_tokens < 960
