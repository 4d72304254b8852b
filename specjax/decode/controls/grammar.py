"""Grammars as pushdown automata on the device, so that every node has its own stack and its own mask.

All automata share one FSM table of integers. `grammar/automaton.py` describes an automaton's arrays, and
`Automaton.step` is what this does, for one token on the host.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.decode.controls.history import History
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.tree import Path
from specjax.grammar import automaton as columns
from specjax.grammar.automaton import ACTION_WIDTH, IN_ANSWER, STATE_WIDTH, Automaton
from specjax.grammar.limits import MAX_ACTIONS, MAX_NESTING, MAX_POPS, MAX_PUSHES
from specjax.kernels.device import device_profile
from specjax.kernels.gather import take
from specjax.pytree import Struct

type FsmTable = Int[Array, " cells"]
type Ints = Int[Array, "B ..."]

NO_BUDGET = 2**31 - 1


def cells_of(automaton: Automaton) -> np.ndarray:
    """Its part of the FSM table."""
    return np.concatenate([array.ravel() for array in _arrays(automaton)], dtype=np.int32)


def _arrays(automaton: Automaton) -> list[np.ndarray]:
    return [automaton.classes, automaton.states, automaton.cells, automaton.actions, automaton.returns]


class Tables(Struct):
    """Reads each row's automaton. A state of -1 gives nothing of meaning."""

    fsm_table: FsmTable
    starts: Int[Array, "B 5"]  # of its arrays, in the order of `cells_of`

    def class_of(self, tokens: Ints) -> Ints:
        return self._read(0, tokens)

    def state(self, states: Ints, column: int) -> Ints:
        return self._read(1, states * STATE_WIDTH + column)

    def cell(self, states: Ints, classes: Ints) -> Ints:
        inside = (classes >= self.state(states, columns.FIRST)) & (classes < self.state(states, columns.LAST))
        return jnp.where(inside, self._read(2, self.state(states, columns.CELLS) + classes), -1)

    def action(self, numbers: Ints, column: int | Ints) -> Ints:
        return self._read(3, numbers * ACTION_WIDTH + column)

    def after_pop(self, sites: Ints, exits: Ints) -> Ints:
        return self._read(4, sites + exits)

    def _read(self, array: int, index: Ints) -> Ints:
        index = self.starts[:, array].reshape(-1, *[1] * (index.ndim - 1)) + index
        return self.fsm_table.at[index].get(mode="clip", wrap_negative_indices=False)


class Positions(Struct):
    """A state of -1 allows anything. Rows without a grammar have it, and so do nodes after an illegal draft."""

    states: Int[Array, "B N"]
    tops: Int[Array, "B N"]  # the index of the top frame
    sites: Int[Array, "B N MAX_NESTING"]
    counts: Int[Array, "B N MAX_NESTING"]

    def at(self, nodes: Int[Array, "B M"]) -> "Positions":
        return Positions(*(take(array, nodes) for array in (self.states, self.tops, self.sites, self.counts)))

    def allows(self, tables: Tables, token_ids: Int[Array, " V"]) -> Bool[Array, "B N V"]:
        """A state has few actions, so the stack is asked about each of those and not about each token."""
        shape = *self.states.shape, MAX_ACTIONS
        possible = self._follow(tables, jnp.broadcast_to(jnp.arange(MAX_ACTIONS), shape))[0] >= 0
        possible = lax.optimization_barrier(possible)  # or XLA may work it out again for each token
        cells = tables.cell(self.states[..., None], tables.class_of(token_ids[None])[:, None])
        acting = jnp.take_along_axis(possible, jnp.clip(cells, 0, MAX_ACTIONS - 1), axis=-1, mode="clip")
        return (self.states < 0)[..., None] | (cells >= MAX_ACTIONS) | ((cells >= 0) & acting)

    def step(self, tables: Tables, tokens: Int[Array, "B N"], moving: Bool[Array, "B N"]) -> "Positions":
        cells = tables.cell(self.states, tables.class_of(tokens))
        moving &= self.states >= 0
        cells, numbers, tops = (x[..., 0] for x in self._follow(tables, cells[..., None]))
        acts = moving & (cells >= 0) & (cells < MAX_ACTIONS)
        states = jnp.where(acts, tables.action(numbers, columns.TARGET), jnp.maximum(cells - MAX_ACTIONS, -1))
        pushes = jnp.where(acts, tables.action(numbers, columns.PUSHES), 0)

        # Frames past the top mean nothing, so all that an action may push are written.
        above = jnp.arange(MAX_NESTING) - tops[..., None]
        place = jnp.clip(above, 0, MAX_PUSHES)
        site = tables.action(numbers[..., None], columns.SITES + place - 1)
        count = tables.action(numbers[..., None], columns.COUNTS + place) + jnp.where(above == 0, self.counts, 0)
        return Positions(
            states=jnp.where(moving, states, self.states),
            tops=jnp.where(moving & (cells >= 0), tops + pushes, self.tops),
            sites=jnp.where(acts[..., None] & (above > 0), site, self.sites),
            counts=jnp.where(acts[..., None] & (above >= 0), count, self.counts),
        )

    def _follow(self, tables: Tables, cells: Int[Array, "B N K"]) -> tuple[Int[Array, "B N K"], ...]:
        """Through the pops of these cells: the cell that each ends on or -1, its action, and the top frame by then."""

        def link(_: Int[Array, ""], carry: tuple[Array, ...]) -> tuple[Array, ...]:
            cells, numbers, tops = carry
            acts = (cells >= 0) & (cells < MAX_ACTIONS)
            count = jnp.take_along_axis(self.counts, tops, axis=-1, mode="clip")
            site = jnp.take_along_axis(self.sites, tops, axis=-1, mode="clip")
            exits = tables.action(numbers, columns.EXIT)
            fits = (tables.action(numbers, columns.LOW) <= count) & (count <= tables.action(numbers, columns.HIGH))
            fits &= tops + tables.action(numbers, columns.PUSHES) < MAX_NESTING
            fits &= (exits < 0) | (tops > self.tops[..., None] - MAX_POPS)
            pops = acts & fits & (exits >= 0)
            states = tables.after_pop(site, exits)
            rest = tables.cell(states, tables.action(numbers, columns.TARGET))
            return (
                jnp.where(pops, rest, jnp.where(acts & ~fits, -1, cells)),
                jnp.where(pops, tables.state(states, columns.ACTIONS) + rest, numbers),
                tops - pops,
            )

        numbers = tables.state(self.states[..., None], columns.ACTIONS) + cells
        start = cells, numbers, jnp.broadcast_to(self.tops[..., None], cells.shape)
        # A GPU pays more for a pass of a loop than for these few reads, and a CPU pays to compile them.
        return lax.fori_loop(0, MAX_POPS + 1, link, start, unroll=not device_profile().is_cpu)


class Progress(Struct):
    """How far each row has come."""

    root: Positions  # one for each row, after its newest token
    answer_from: Int[Array, " B"]  # the length that it had after the last token that is not of its answer


class Grammar(Struct):
    """It also follows a model's thoughts, for rows that have no other grammar."""

    starts: Int[Array, "B 5"]  # of the automaton's arrays in the FSM table; all 0 for none
    budget: Int[Array, " B"]  # after so many tokens of output, thoughts are made to end
    progress: Progress

    @classmethod
    def of_row(
        cls, automaton: Automaton | None, offset: int, prompt_length: int, output: list[int], budget: int | None = None
    ) -> "Grammar":
        """As host arrays. `offset` is where the automaton lies in the FSM table."""
        starts = np.zeros(5, np.int32)
        frames = np.zeros((2, 1, 1, MAX_NESTING), np.int32)
        state, top, answer_from = -1, 0, 0
        if automaton and (position := automaton.after(output)):
            starts[:] = offset + np.cumsum([0, *(array.size for array in _arrays(automaton)[:-1])])
            frames[:, 0, 0, : len(position.frames)] = np.transpose(position.frames)
            state, top = position.state, len(position.frames) - 1
            answer_from = prompt_length + automaton.before_answer(output)

        def one(value: object) -> Array:
            return np.array([value], np.int32)  # type: ignore[return-value]

        root = Positions(one([state]), one([top]), *frames)
        return cls(one(starts), one(NO_BUDGET if budget is None else budget), Progress(root, one(answer_from)))

    def tables(self, fsm_table: FsmTable) -> Tables:
        return Tables(fsm_table, self.starts)

    def positions(self, tables: Tables, history: History) -> Positions:
        """Of each node."""

        def descend(level: Int[Array, ""], positions: Positions) -> Positions:
            back = history.depths - 1 - level
            tokens = jnp.take_along_axis(history.drafts, back[..., None], axis=-1, mode="clip")[..., 0]
            return positions.step(tables, tokens, back >= 0)

        roots = self.progress.root.at(jnp.zeros_like(history.depths))
        return lax.fori_loop(0, jnp.where(self.starts[:, 1:2] > 0, history.depths, 0).max(), descend, roots)

    def mask(self, tables: Tables, positions: Positions, logits: Logits, history: History) -> Logits:
        """The tag that ends thoughts which are over budget wins over every other control."""
        token_ids = jnp.arange(logits.shape[-1])
        closers = tables.state(positions.states, columns.CLOSER)
        is_due = (positions.states >= 0) & (closers >= 0) & (history.generated >= self.budget[:, None])
        allowed = jnp.where(is_due[..., None], token_ids == closers[..., None], positions.allows(tables, token_ids))
        return jnp.where(allowed, jnp.where(is_due[..., None], 0, logits), -jnp.inf)

    def along(self, tables: Tables, positions: Positions, path: Path, emitted: History) -> Progress:
        """After the whole path. A row that takes only a part of it has ended."""
        on_path = jnp.arange(path.tokens.shape[1]) < path.length[:, None]
        after = positions.at(path.nodes).step(tables, path.tokens, on_path)
        is_early = on_path & (after.states >= 0) & (tables.state(after.states, columns.CLOSER) != IN_ANSWER)
        last = jnp.maximum(jnp.where(is_early, emitted.lengths, 0).max(axis=1), self.progress.answer_from)
        return Progress(after.at(path.length[:, None] - 1), last)
