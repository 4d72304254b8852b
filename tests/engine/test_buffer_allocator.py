import numpy as np

from specjax.decode.controls.grammar import cells_of
from specjax.engine.scheduler.buffer_allocator import BLOCK, BufferAllocator
from specjax.grammar import Automaton


def test_automata_in_use_stay_whole_while_others_come_and_go():
    random, cells, writes = np.random.default_rng(0), np.zeros(8 * BLOCK, np.int32), []

    def write(start, block):
        cells[start : start + BLOCK] = block
        writes.append(start)

    def automaton(blocks):
        return Automaton.of_table(*(random.integers(9, size=size) for size in (50, (100, blocks * BLOCK // 101), 100)))

    fsm_table, automata = (
        BufferAllocator(len(cells), BLOCK, cells_of, write),
        [automaton(blocks) for blocks in (1, 1, 1, 2, 2, 3, 4)],
    )
    used, refused, reused = [], 0, 0
    for _ in range(200):
        if used and random.random() < 0.5:
            fsm_table.leave(used.pop(random.integers(len(used)))[0])
            continue
        chosen, before = automata[random.integers(len(automata))], len(writes)
        if (offset := fsm_table.enter(chosen)) is None:
            refused += 1
            assert used and len(writes) == before
        else:
            reused += len(writes) == before and (chosen, offset) not in used
            used.append((chosen, offset))
        for each, start in used:
            assert np.array_equal(cells[start:][: len(cells_of(each))], cells_of(each))
    assert refused and reused
