"""The clock is a number that the tests move."""

import queue
import types

import jax
import pytest

from specjax.cli import compiling
from specjax.cli.reply import Reply


@pytest.fixture
def time(monkeypatch):
    time = types.SimpleNamespace(now=100.0, perf_counter=lambda: time.now, said=queue.SimpleQueue())
    monkeypatch.setattr(compiling, "time", time)
    monkeypatch.setattr(compiling, "say", time.said.put)
    return time


def compile_for(time, seconds, meanwhile=lambda: None):
    """One stage inside another."""

    def inner(x):
        time.now += seconds
        meanwhile()
        return x

    jax.jit(lambda x: jax.jit(inner)(x)).lower(1)


def test_a_replys_times_leave_out_compiling(time):
    def deltas():
        compile_for(time, 27)
        time.now += 0.5
        yield types.SimpleNamespace(token_ids=[1], result=None)
        time.now += 1
        compile_for(time, 9)
        time.now += 1
        yield types.SimpleNamespace(token_ids=[1] * 10, result=types.SimpleNamespace(token_ids=[1] * 11))

    with compiling.CompileClock() as clock:
        reply = Reply(deltas(), clock)
        assert len(list(reply)) == 2
    compile_for(time, 5)
    assert (reply.wait, reply.speed, clock.seconds) == (0.5, 5, 36)


def test_each_long_wait_is_announced_once_while_it_lasts(time):
    heard = []

    def listen():
        heard.append(time.said.get(timeout=120))

    with compiling.CompileClock() as clock:
        compile_for(time, 1, listen)
        compile_for(time, 60)
        clock.note_output()
        compile_for(time, 60)
        compile_for(time, 1, listen)
    assert [line[:9] for line in heard] == ["Compiling"] * 2 and time.said.empty()
