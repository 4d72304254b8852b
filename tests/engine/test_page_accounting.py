"""The real scheduler over a stand-in for the device, which keeps true reference counts and compiles nothing."""

import collections
import random
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from specjax import SamplingParams
from specjax.cache.layout import CacheLayout, Window
from specjax.decode import NGram, Status
from specjax.decode.sampling.logprobs import Logprobs
from specjax.engine.executor.compiler import Compiler
from specjax.engine.executor.runner import Runner
from specjax.engine.executor.speculation_levels import SpeculationLevels
from specjax.engine.executor.transfer import Report
from specjax.engine.requests.output import Output
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.scheduler import Scheduler
from specjax.engine.setup.capacity import Capacity
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

WIDTHS, MARGIN = (32, 128), 5


def most_pages(window):
    return pages_for(4096 + MARGIN, PAGE_SIZE) if window is None else window.most_pages(WIDTHS[-1] + MARGIN, PAGE_SIZE)


class Device:
    """`pages` has the size of each table, by its window."""

    chunk_width, chunk_widths, brief_prefill = Runner.chunk_width, WIDTHS, WIDTHS[-1]
    write_fsm_table = write_vectors = last_chunk = broadcaster = None
    compiler = Compiler(None)
    extras = SimpleNamespace(vector_rows=0, encoder_pages=0)
    request_encoder = SimpleNamespace(vocab_size=32, both_ways=False, row=lambda request, *offsets: request)

    def __init__(self, chance, pages, *, has_pool=True, remembers=True):
        self.chance, self.speculator = chance, SimpleNamespace(drafter=NGram(length=3))
        self.drafter_has_pool, self.drafter_remembers = has_pool, remembers
        self.windows = tuple(pages)
        layout = CacheLayout((), self.windows)
        self.capacity = Capacity(4096, 4, layout, tuple(pages.values()), tuple(map(most_pages, pages)))
        self.levels = SpeculationLevels(self.speculator.drafter, 4, adaptive=chance.random() < 0.5)
        self.group_size = chance.choice([1, 4])
        self.references = [collections.Counter() for _ in pages]
        self.cached_pages = [{} for _ in pages]
        self.rows = {}

    def admit(self, slot, request, handles):
        tables = []
        for own, cached_pages, references in zip(handles, self.cached_pages, self.references, strict=True):
            tables.append({column: cached_pages[handle] for column, handle in enumerate(own) if handle})
            references.update(tables[-1].values())
        cached = PAGE_SIZE * (max(tables[0], default=-1) + 1)
        lengths = {"length": request.length, "limit": max(request.limit, request.length + 1)}
        self.rows[slot] = SimpleNamespace(tables=tables, cached=cached, drafted=0, **lengths)

    def compile(self, programs):
        return []

    def prefill(self, slots, width, until):
        for row, stop in zip(map(self.rows.get, slots), until, strict=True):
            count = min(min(row.length - 1, stop) - row.cached, width)
            self._run(row, count + 1)
            row.cached = row.drafted = row.cached + count

    def catch_up(self, slot):
        row = self.rows[slot]
        if self.drafter_remembers:
            self._read(row, row.drafted, tables=1 if self.drafter_has_pool else None)
        row.drafted = row.cached

    def score(self, slot, start):
        """Each logit is its position, if that is cached."""
        row = self.rows[slot]
        self._read(row, start)
        positions = start + np.arange(WIDTHS[0])
        return np.where(positions < row.cached, positions, -1)[:, None], Logprobs(positions, None, None)

    def burst(self, slots, bucket, level, rounds, stop_loss=None):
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

    def cache_pages(self, table, slot, handles):
        kept = {handle: self.rows[slot].tables[table][column] for column, handle in enumerate(handles) if handle}
        self.cached_pages[table] |= kept
        self.references[table].update(kept.values())

    def release(self, table, spans, handles):
        pages = [self.cached_pages[table].pop(handle) for handle in handles]
        for slot, start, stop in spans:
            held = self.rows[slot].tables[table]
            pages += [held.pop(column) for column in list(held) if start <= column < stop]
        assert collections.Counter(pages) <= self.references[table]
        self.references[table] -= collections.Counter(pages)

    def _run(self, row, slots):
        for held, references, size in zip(row.tables, self.references, self.capacity.pages, strict=True):
            for column in range(max(held, default=-1) + 1, pages_for(row.cached + slots, PAGE_SIZE)):
                held[column] = page = object()
                references[page] = 1
            assert len(references) <= size
        self._read(row, row.cached)

    def _read(self, row, position, tables=None):
        """All that the tokens from this position on can see."""
        columns = range(pages_for(row.cached, PAGE_SIZE))
        for held, window in zip(row.tables[:tables], self.windows, strict=False):
            first = 0 if window is None else (position - window.horizon) // PAGE_SIZE
            assert {column for column in columns if column >= first or column * PAGE_SIZE < window.sinks} <= held.keys()


def request(prompt, new, salt=b"", params=None, **fields):
    params = params or SamplingParams()
    output = Output(params, (), None)
    return Request(prompt=prompt, params=params, seed=0, limit=len(prompt) + new, output=output, salt=salt, **fields)


def step(scheduler, most):
    for _ in range(most):
        if not scheduler.idle:
            scheduler.step()


@pytest.mark.parametrize("seed", range(120))
def test_windows_never_overrun_a_pool_read_a_freed_page_or_leak_one(seed):
    chance = random.Random(seed)
    window = Window(chance.choice([0, 4, 128]), chance.choice([1, 30, 64, 200]))
    full = chance.choice([{}, {None: 31}, {None: 100}])
    has_pool, remembers = chance.choice([(True, True), (False, True), (False, False)])
    pages = full | {window: most_pages(window) + chance.choice([0, 1, 3, 20])}
    device = Device(chance, pages, has_pool=has_pool, remembers=remembers)
    scheduler, texts, requests = Scheduler(device), [chance.choices(range(32), k=1500) for _ in range(2)], []
    scheduler.bursts.prepare_all(device.levels.buckets)
    for _ in range(8):
        prompt = chance.choice(texts)[: chance.choice([1, 64, 65, 129, 700, 1500])]
        if all(table.can_pin(len(prompt)) for table in scheduler.kv_manager.tables) and chance.random() < 0.2:
            requests.append(request(prompt, 0, pin=True))
        else:
            new, salt = chance.choice([1, 40, 400]), chance.choice([b"", b"", None])
            scores = {name: chance.random() < 0.2 for name in ("return_prompt_logits", "return_generation_logits")}
            requests.append(request(prompt, new, salt, SamplingParams(**scores), streaming=chance.random() < 0.3))
        scheduler.add(requests[-1:])
        step(scheduler, chance.choice([0, 0, 1, 5, 20]))
        if chance.random() < 0.1:
            scheduler.cancel([requests.pop(chance.randrange(len(requests)))])
    step(scheduler, 5000)

    for each in requests:
        result = each.result("xla", "same text")
        assert each.length == each.limit
        if each.params.return_prompt_logits:
            assert result.prompt_logits.ravel().tolist() == list(range(len(each.prompt)))
        if each.params.return_generation_logits:
            assert result.generation_logits.ravel().tolist() == list(range(len(each.prompt) - 1, each.length - 1))
    for references, cached, table in zip(
        device.references, device.cached_pages, scheduler.kv_manager.tables, strict=True
    ):
        assert references == collections.Counter(cached.values()) and len(cached) == len(table.cache)


def cached_tokens(device, *requests):
    scheduler = Scheduler(device)
    for each in requests:
        scheduler.add([each])
        step(scheduler, 200)
    return requests[-1].cached_tokens


DOCUMENT, WINDOW = list(range(32)) * 32, Window(0, 64)


def test_for_a_drafter_that_replays_the_last_pages_that_a_window_has_left_are_evicted_first():
    prompts = DOCUMENT, [5] * 330, DOCUMENT
    assert 800 < cached_tokens(Device(random.Random(0), {WINDOW: 20}), *(request(each, 1) for each in prompts)) < 960


def test_a_conversation_resumes_from_its_last_window():
    device = Device(random.Random(0), {None: 100, WINDOW: most_pages(WINDOW)})
    assert cached_tokens(device, request(DOCUMENT, 200), request(DOCUMENT + [0] * 200 + [1] * 9, 1)) == 1216


@pytest.mark.parametrize(("pin", "expected"), [(False, 0), (True, 960)])
def test_a_prefix_whose_window_was_evicted_runs_again_unless_it_is_pinned(pin, expected):
    device = Device(random.Random(0), {None: 100, WINDOW: 10})
    first = request(DOCUMENT, 0 if pin else 1, pin=pin)
    assert cached_tokens(device, first, request([5] * 1000, 1), request([*DOCUMENT, 7], 1)) == expected


@pytest.mark.parametrize("leaving", ["finished", "preempted"])
def test_a_device_that_fails_while_a_request_leaves_does_not_lose_it(leaving):
    device = Device(random.Random(0), {None: 100})
    scheduler = Scheduler(device)
    lost = request([1, 2, 3], 1 if leaving == "finished" else 500)
    scheduler.add([lost])
    scheduler.step()

    def release(*_):
        raise MemoryError

    device.release = release
    with pytest.raises(MemoryError):
        step(scheduler, 5) if leaving == "finished" else scheduler.clear()
    assert (lost.done, lost in scheduler.requests) == (leaving == "finished", leaving == "preempted")
