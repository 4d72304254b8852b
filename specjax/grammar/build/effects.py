"""What each token does to a machine, from every state.

The *effect* of some bytes is an action for each state that allows them. A vocabulary has few distinct effects, so the
nodes of its trie take the numbers of theirs, a depth at a time, and each effect meets each kind of byte once.
"""

import numpy as np
from jaxtyping import Int, Int32

from specjax.grammar.automaton import ACTION_WIDTH, COUNTS, EXIT, HIGH, LOW, PUSHES, SITES, TARGET
from specjax.grammar.build.machine import Machine
from specjax.grammar.build.vocabulary import Vocabulary
from specjax.grammar.expressions import UNBOUNDED
from specjax.grammar.limits import MAX_PUSHES, Budget

# An entry of an effect is an action and then its state. The target of one that pops is the effect of the bytes after
# the pop, on the states that a pop can lead to.
STATE = ACTION_WIDTH
type Entries = Int32[np.ndarray, "n ACTION_WIDTH+1"]

NONE = 0  # the effect that no state allows
_ENTRY_BYTES = 4 * (ACTION_WIDTH + 1)
_ENTRIES_PER_STEP = 16
_ENTRIES_AT_ONCE = 2**18


class Effects:
    def __init__(self, machine: Machine, budget: Budget) -> None:
        self._machine = machine
        self._budget = budget
        self._kinds = machine.table.shape[1]
        low, high, add, site, _, exit_, self._targets = machine.edges.T
        self._plain = (low == 0) & (high == UNBOUNDED) & (add == 0) & (site < 0) & (exit_ < 0)
        self._effects: list[bytes] = []
        self._numbers: dict[bytes, int] = {}
        self.first_kinds: list[int] = []  # of the bytes that each was first found for, or -1 for none
        self._after = np.full(0, -1, np.int32)  # at an effect times the kinds, plus a kind: that of one byte more
        self._number(b"", -1)
        self._of_no_bytes = self._number(_staying(np.arange(len(machine.table))).tobytes(), -1)
        self._just_popped = self._number(_staying(np.unique(machine.returns)).tobytes(), -1)
        self._make_room()

    def of_tokens(self, vocabulary: Vocabulary) -> Int32[np.ndarray, " V"]:
        levels = [np.array([self._of_no_bytes], np.int32)]
        for parents, values in vocabulary.levels:
            levels.append(self._advance(levels[-1].take(parents), self._machine.kinds.take(values)))
        return np.concatenate(levels[1:]).take(vocabulary.nodes)

    def entries(self, effects: list[int]) -> tuple[Entries, Int[np.ndarray, " n"]]:
        """Those of all these effects, and how many each has."""
        stored = [self._effects[effect] for effect in effects]
        sizes = np.array([len(each) for each in stored], np.int64) // _ENTRY_BYTES
        return np.frombuffer(b"".join(stored), np.int32).reshape(-1, ACTION_WIDTH + 1), sizes

    def _advance(self, effects: Int32[np.ndarray, " n"], kinds: Int[np.ndarray, " n"]) -> Int32[np.ndarray, " n"]:
        pairs = effects * self._kinds + kinds
        found = self._after.take(pairs)
        if found.min() >= 0:
            return found
        unknown = pairs[found < 0]
        # Each pair once, with no sort of them all: the last to write its mark keeps it.
        marks = -2 - np.arange(len(unknown), dtype=np.int32)
        self._after[unknown] = marks
        unknown = np.sort(unknown[self._after[unknown] == marks])
        self._after[unknown] = -1
        self._compute(unknown)
        return self._after.take(pairs)

    def _compute(self, pairs: Int[np.ndarray, " n"]) -> None:
        effects, kinds = np.divmod(pairs, self._kinds)
        is_new = np.append(True, effects[1:] != effects[:-1])
        places = np.cumsum(is_new) - 1
        entries, sizes = self.entries(effects[is_new].tolist())
        counts = sizes[places]
        ends = np.cumsum(counts)
        if ends[-1] > _ENTRIES_AT_ONCE and len(pairs) > 1:
            self._compute(pairs[: len(pairs) // 2])
            self._compute(pairs[len(pairs) // 2 :])
            return
        owners = np.repeat(np.arange(len(pairs)), counts)
        sources = np.arange(ends[-1]) + (np.cumsum(sizes)[places] - ends).take(owners)
        after, kept = self._read(entries, sources, kinds.take(owners))
        self._budget.spend(len(pairs) // 2 + (len(sources) // 4 + len(after)) // _ENTRIES_PER_STEP)

        stored = after.tobytes()
        edges = (np.searchsorted(owners[kept], np.arange(len(pairs) + 1)) * _ENTRY_BYTES).tolist()
        numbers = []
        for effect, kind, start, end in zip(effects.tolist(), kinds.tolist(), edges, edges[1:], strict=False):
            key = stored[start:end]
            number = self._numbers.get(key)
            if number is None:
                first = self.first_kinds[effect]
                number = self._number(key, kind if first < 0 else first)
            numbers.append(number)
        self._make_room()
        self._after[pairs] = numbers

    def _read(
        self, entries: Entries, sources: Int[np.ndarray, " n"], kinds: Int[np.ndarray, " n"]
    ) -> tuple[Entries, Int[np.ndarray, " m"]]:
        """Each of these entries after a byte of its kind, and the places of those that allow it."""
        targets = entries[:, TARGET].take(sources)
        popped = entries[:, EXIT].take(sources) >= 0
        moves = self._machine.table.take(targets * self._kinds + kinds, mode="clip")
        if popped.any():
            rests = self._advance(targets[popped], kinds[popped])
            moves[popped] = np.where(rests == NONE, -1, rests)
        [kept] = np.nonzero(moves >= 0)
        after = entries.take(sources[kept], axis=0)
        moves = moves[kept]
        popped = popped[kept]
        if not kept.size:
            return after, kept
        after[:, TARGET] = np.where(popped, moves, self._targets.take(moves, mode="clip"))
        [special] = np.nonzero(~(popped | self._plain.take(moves, mode="clip")))
        if not special.size:
            return after, kept
        possible = np.ones(len(kept), bool)
        after[special], possible[special] = self._act(after[special], self._machine.edges[moves[special]])
        return (after, kept) if possible.all() else (after[possible], kept[possible])

    def _act(self, entries: Entries, edges: Int32[np.ndarray, "n 7"]) -> tuple[Entries, np.ndarray]:
        """With what these edges do to counters and the stack. A frame that the token itself pushed is known here."""
        low, high, add, site, count, exit_, _ = edges.T
        rows = np.arange(len(entries))
        depth = entries[:, PUSHES].copy()
        before = entries[rows, COUNTS + depth]
        outer = depth == 0
        lowest = np.where(outer, np.maximum(entries[:, LOW], low - before), entries[:, LOW])
        bounded = outer & (high < UNBOUNDED)
        highest = np.where(bounded, np.minimum(entries[:, HIGH], high - before), entries[:, HIGH])
        possible = np.where(outer, lowest <= highest, (low <= before) & (before <= high))
        entries[:, LOW] = lowest
        entries[:, HIGH] = highest
        entries[rows, COUNTS + depth] += add

        possible &= (site < 0) | (depth < MAX_PUSHES)
        [push] = np.nonzero((site >= 0) & possible)
        entries[push, SITES + depth[push]] = site[push]
        entries[push, COUNTS + depth[push] + 1] = count[push]
        entries[push, PUSHES] += 1

        [pop] = np.nonzero((exit_ >= 0) & ~outer)
        entries[pop, TARGET] = self._machine.returns[entries[pop, SITES + depth[pop] - 1] + exit_[pop]]
        entries[pop, SITES + depth[pop] - 1] = 0
        entries[pop, COUNTS + depth[pop]] = 0
        entries[pop, PUSHES] -= 1

        [leave] = np.nonzero((exit_ >= 0) & outer)
        entries[leave, EXIT] = exit_[leave]
        entries[leave, TARGET] = self._just_popped
        entries[leave, COUNTS] = 0
        return entries, possible

    def _number(self, effect: bytes, first_kind: int) -> int:
        if effect not in self._numbers:
            self._budget.spend(2 + len(effect) // _ENTRY_BYTES)
            self._numbers[effect] = len(self._effects)
            self._effects.append(effect)
            self.first_kinds.append(first_kind)
        return self._numbers[effect]

    def _make_room(self) -> None:
        needed = len(self._effects) * self._kinds
        if needed > len(self._after):
            self._after = np.append(self._after, np.full(2 * needed - len(self._after), -1, np.int32))
            self._after[: self._kinds] = NONE


def _staying(states: Int[np.ndarray, " n"]) -> Entries:
    entries = np.zeros((len(states), ACTION_WIDTH + 1), np.int32)
    entries[:, STATE] = entries[:, TARGET] = states
    entries[:, HIGH] = UNBOUNDED
    entries[:, EXIT] = -1
    return entries
