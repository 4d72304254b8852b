import contextlib

import jax
import numpy as np

from specjax.cache.layout import CacheLayout
from specjax.engine.setup.capacity import Capacity


def outputs(results):
    return [(result.token_ids, result.text, result.finish_reason) for result in results]


def assert_pool_is_whole(llm):
    """With nothing running, the prefix cache holds one reference to each of its pages, and nothing else holds any."""

    def read():
        device = llm._runner.device
        handles = [
            [entry.handle for entry in table.cache._entries.values()] for table in llm._scheduler.kv_manager.tables
        ]
        return *jax.device_get((device.state.pages, device.cached_pages)), handles

    for pages, cached_pages, handles in zip(*llm._worker.post(read).result(), strict=True):
        holders = np.bincount([0, *cached_pages[handles]], minlength=pages.num_pages)
        assert pages.allocator.references.tolist() == holders.tolist() and holders.max() == 1
        assert sorted(pages.allocator.free[: pages.allocator.available]) == np.flatnonzero(holders == 0).tolist()
        assert not pages.table.any()
    assert (llm.metrics().pages_in_use, llm.metrics().running, llm.metrics().waiting) == (0, 0, 0)


@contextlib.contextmanager
def no_compiling():
    compiled = []

    def listen(event, seconds, **details):
        if "backend_compile" in event:
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled, compiled


def one_table(target, max_model_len, max_num_seqs, pages):
    return Capacity(max_model_len, max_num_seqs, CacheLayout.whole(target.cache_specs()), (pages,), (pages,))
