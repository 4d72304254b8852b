"""One round: reserve, draft, verify, accept, commit. Every drafter, and plain decoding, goes through this."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from specjax.cache.recurrent import RecurrentPass
from specjax.decode.drafting.drafter import Chunk
from specjax.decode.drafting.expert_cost import ExpertCost, pruned
from specjax.decode.drafting.guide import Guide
from specjax.decode.drafting.packing import PackedCache, Packing, likeliest_of_batch, within_budget
from specjax.decode.drafting.requested import as_requested
from specjax.decode.rows import Rows
from specjax.decode.sampling.accept import Fidelity
from specjax.decode.sampling.verify import sample_and_accept
from specjax.decode.sampling.vocabulary import Scores, Vocabulary
from specjax.decode.state import Speculator, State, slots_per_round
from specjax.decode.tree import Path, Tree
from specjax.kernels.gather import take
from specjax.pytree import Struct

type Taps = Float[Array, "B N taps H"]


class RoundInfo(Struct):
    tree: Tree  # as the drafter proposed it
    path: Path  # as it was appended: cut at a stop or a limit, and empty for a row that was not running

    def drafts(self, row: int) -> list[tuple[int, ...]]:
        """For each live node but the root, the tokens that lead to it."""
        paths: list[tuple[int, ...]] = [()]
        for node in range(1, int(self.tree.live[row])):
            paths.append((*paths[self.tree.parents[row, node]], int(self.tree.tokens[row, node])))
        return paths[1:]

    def emitted(self, row: int) -> list[int]:
        """The accepted drafts, then the target's own token."""
        return self.path.tokens[row, : self.path.length[row]].tolist()


def speculative_round(speculator: Speculator, state: State) -> tuple[State, RoundInfo]:
    """Advance each running row by one accepted path and one token of the target's own.

    Before and after, the target's cache holds every token of a row but the newest.
    """
    # Reserving comes first, so that a row short of pages stops before it has written anything.
    state = state.reserve(state.rows.running, slots_per_round(speculator.drafter))
    active = state.rows.running
    with jax.named_scope("draft"):
        state, proposed, tree = _draft(speculator, state)
    with jax.named_scope("verify"):
        state, scores, taps, recurrent = _verify(speculator, state, tree)
    with jax.named_scope("accept"):
        result = sample_and_accept(speculator.rule, tree, scores, state.rows, speculator.fsm_table)
        token_log = state.token_log and state.token_log.record(state.rows, tree, result.path, result.logprobs)
        rows, path = result.apply(state.rows, tree)
    if observer := speculator.observer:
        live = jnp.where(active, tree.live, 0)
        observer.round(speculator.target, speculator.backend, tree, state.rows.cached, live, path, taps)
    with jax.named_scope("commit"):
        state = state.replace(states=recurrent and recurrent.commit(path.nodes, path.length))
        state = _commit(speculator, state.replace(rows=rows, token_log=token_log), active, tree, path, taps)
    return state, RoundInfo(proposed.replace(drawn_from=None), path)


def _draft(speculator: Speculator, state: State) -> tuple[State, Tree, Tree]:
    """The drafter's tree, and the tree to verify."""
    rows = state.rows
    guide = Guide.of(rows, speculator.fsm_table, speculator.target.config.vocab_size)
    proposed, memory = speculator.drafter.propose(
        state.context(speculator, rows.running).replace(guide=guide), state.memory
    )
    tree = _amended(speculator, proposed.rooted_at(rows.newest), rows, guide)
    tree = rows.trim(tree)
    if budget := speculator.budget(rows):
        tree = within_budget(tree, rows.running, budget)
    return state.remember(memory, rows.running), proposed, tree


def _amended(speculator: Speculator, tree: Tree, rows: Rows, guide: Guide) -> Tree:
    """With what the drafter does not know of: each row's settings, the cost of nodes, and a grammar's forced run."""
    tree = as_requested(tree, rows, speculator.rule)
    if speculator.rule.needs_draws:
        return tree
    if speculator.rule.fidelity is Fidelity.TEXT:
        cost = ExpertCost.of(speculator.target)
        if cost is not None and tree.chances is not None:
            tree = pruned(rows.trim(tree), rows.running, cost)
        if budget := speculator.budget(rows):
            tree = likeliest_of_batch(rows.trim(tree), rows, budget)
    return tree if speculator.drafter.guided else guide.with_forced_run(tree.replace(chances=None), rows)


def _verify(speculator: Speculator, state: State, tree: Tree) -> tuple[State, Scores, Taps, RecurrentPass | None]:
    """One pass of the target. Node i takes the slot `cached + i`, at the position `cached + depth`."""
    rows = state.rows
    live = jnp.where(rows.running, tree.live, 0)
    lineage = None if tree.is_chain else tree.lineage()
    cache = state.cache.extend(speculator.backend, prefix=rows.cached, live=live, mask=tree.mask(), lineage=lineage)
    if tree.size > 1:
        cache = cache.tentative(tree.size, lineage)
    positions = rows.cached[:, None] + tree.depths()
    head, vocabulary = Vocabulary.of(speculator.target)
    if budget := speculator.budget(rows):
        packing = Packing.of(live, tree.size, budget)
        final, taps, packed = speculator.target(
            packing.pack(tree.tokens), packing.pack(positions), PackedCache(cache, packing), speculator.taps
        )
        logits = packing.spread(head.logits(final, speculator.backend))
        taps = packing.spread(taps)
        cache = packed.cache
    else:
        final, taps, cache = speculator.target(tree.tokens, positions, cache, speculator.taps)
        logits = head.logits(final, speculator.backend)
    scores = Scores(logits, vocabulary, head.config.vocab_size)
    return state.after(cache), scores, taps, cache.recurrent


def _commit(
    speculator: Speculator, state: State, active: Bool[Array, " B"], tree: Tree, path: Path, taps: Taps
) -> State:
    """Rollback is no more than this: the rejected slots lie past the new length, and the next round overwrites them."""
    start = state.rows.cached - path.length
    steps = jnp.arange(path.nodes.shape[1])

    if not tree.is_chain:  # a chain's path is in place already
        moved = (steps < path.length[:, None]) & (path.nodes != steps)
        cache = state.cache.move(start[:, None] + path.nodes, start[:, None] + steps, moved)
        state = state.replace(pools=cache.pools)

    taps = take(taps[:, :, : len(speculator.drafter.taps)], path.nodes)
    chunk = Chunk(start, path.length, state.rows.window(start, len(steps) + 1), taps)
    return state.hand_over(
        speculator.drafter.commit(state.context(speculator, active), state.memory, chunk), active, chunk
    )
