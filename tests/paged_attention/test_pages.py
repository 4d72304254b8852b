import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.paged_attention import masks
from specjax.paged_attention.pages import SPARE_PAGE, PageTable
from specjax.paged_attention.pool import Pool

ROWS, PAGES, PAGE = 4, 12, 4
reserve, release, share = map(jax.jit, (PageTable.reserve, PageTable.release, PageTable.share))


def held(pages):
    return (np.asarray(pages.table) != SPARE_PAGE).sum(axis=1)


@pytest.mark.parametrize("seed", range(5))
def test_references_equal_holders_through_random_use(seed):
    random, pages = np.random.default_rng(seed), PageTable.create(ROWS, 24, PAGES, PAGE)
    seen = collections.Counter()
    for _ in range(200):
        before, action = held(pages), random.choice(["reserve", "release", "share"])
        if action == "reserve":
            slots, priorities = random.integers(25, size=ROWS), random.integers(3, size=ROWS)
            available, expected, blocked = int(pages.allocator.available), before.copy(), False
            for row in np.argsort(priorities, kind="stable"):
                lacking = max(-(-slots[row] // PAGE) - before[row], 0)
                blocked |= lacking > available
                if not blocked:
                    expected[row], available = before[row] + lacking, available - lacking
            pages, granted = reserve(pages, slots, priorities)
            assert held(pages).tolist() == expected.tolist()
            assert granted.tolist() == (expected * PAGE >= slots).tolist()
            seen["refused"] += blocked
        elif action == "release":
            pages = release(pages, random.random(ROWS) < 0.3)
        elif before.min() == 0:
            shared, full = np.zeros(pages.table.shape, np.int32), max(before.max() - 1, 0)
            shared[before.argmin(), :full] = np.asarray(pages.table)[before.argmax(), :full]
            pages = share(pages, shared)
            assert held(pages)[before.argmin()] == max(before.max() - 1, 0)

        holders = np.bincount(np.ravel(pages.table), minlength=PAGES)
        assert pages.allocator.references[1:].tolist() == holders[1:].tolist()
        free = np.asarray(pages.allocator.free)[: pages.allocator.available]
        assert sorted(free) == [page for page in range(1, PAGES) if not holders[page]]
        seen["shared"] += holders[1:].max() > 1
    assert seen["refused"] and seen["shared"]


def test_a_row_cannot_outgrow_its_table():
    pages, granted = reserve(PageTable.create(ROWS, 24, PAGES, PAGE), np.array([25, 24, 0, 0]), np.arange(ROWS))
    assert granted.tolist() == [False, True, True, True]
    assert held(pages).tolist() == [0, 6, 0, 0]


def test_writes_land_in_the_rows_pages_and_dead_ones_in_the_spare_page():
    keys = np.arange(1, 13, dtype=np.float32).reshape(1, 3, 2, 2)

    @jax.jit
    def written():
        pool = Pool.create(2, 6, 2, PAGE, 2, jnp.float32)
        addresses = pool.locate(jnp.array([[4, 2]]), jnp.array([[3, 4, 5]]), jnp.array([[True, True, False]]))
        return pool.write(1, addresses, keys, -keys).data

    expected = np.zeros((2, 6, 2, 2, PAGE, 2), np.float32)
    for page, offset, index in [(4, 3, 0), (2, 0, 1), (SPARE_PAGE, 1, 2)]:
        expected[1, page, :, :, offset] = keys[0, index], -keys[0, index]
    np.testing.assert_array_equal(written(), expected)


def test_packing_a_mask_loses_nothing():
    visible = np.random.default_rng(0).random((2, 3, 70)) < 0.5
    np.testing.assert_array_equal(jax.jit(lambda x: masks.unpack(masks.pack(x), 70))(visible), visible)
