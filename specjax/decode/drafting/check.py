"""The suite that every drafter passes, ours and yours."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode.drafting.drafter import Drafter, Plain
from specjax.decode.generation import begin, create_pools
from specjax.decode.round import RoundInfo
from specjax.decode.sampling.sampler import Sampling
from specjax.decode.state import Speculator, State
from specjax.decode.stepper import jit_prefill, pad_prompts, rounds_from
from specjax.decode.tree import Tree
from specjax.errors import DrafterError
from specjax.model.target import Target

_PAGE_SIZE = 8  # small, so that short runs cross many page edges
_PROMPT_LENGTHS = (37, 1, 16, 9)
_TEMPERATURES = (0.0, 0.0, 1.0, 0.7)
_AUDITED_ROUNDS = 20


@dataclasses.dataclass(frozen=True)
class DrafterReport:
    """A check of a drafter that is never right proves little, so look at how far this one got."""

    greedy_tokens_per_round: float
    sampled_tokens_per_round: float
    deepest_path: int  # the most drafts accepted in one round
    later_branches: int  # rounds whose path went through a node that is not its parent's first child


@dataclasses.dataclass(frozen=True)
class _Run:
    rounds: list[RoundInfo]

    def runs(self, row: int) -> list[list[int]]:
        return [info.emitted(row) for info in self.rounds if info.path.length[row]]

    def ids(self, row: int) -> list[int]:
        return [token for run in self.runs(row) for token in run]

    def tokens_per_round(self, rows: np.ndarray) -> float:
        return float(np.mean([len(run) for row in np.flatnonzero(rows).tolist() for run in self.runs(row)]))


def check_drafter(
    drafter: Drafter,
    target: Target,
    prompts: Sequence[Sequence[int]] | None = None,
    *,
    max_tokens: int = 64,
    history_free: bool = True,
) -> DrafterReport:
    """Decode with `drafter`, greedily and with seeds, and raise a `DrafterError` that names the first rule it breaks.

    - Its trees have the size and depth it declares, with parents before children.
    - The ids equal those of plain decoding, with NaN in every slot of the pools that has not been written.
    - A row gets the same drafts alone as in a batch of mixed lengths.
    - If it is `history_free`, it drafts after many rounds as it would from a fresh prefill of the same tokens.

    Use a float32 target: in bfloat16, rounding alone changes ids. `prompts` are random by default.
    """
    if prompts is None:
        random = np.random.default_rng(0)
        prompts = [random.integers(target.config.vocab_size, size=length).tolist() for length in _PROMPT_LENGTHS]
    if len(prompts) < len(_TEMPERATURES):
        prompts = [*prompts] * len(_TEMPERATURES)
    temperatures = np.resize(_TEMPERATURES, len(prompts))
    sampling = Sampling.create(len(prompts), temperature=temperatures, seed=np.arange(len(prompts)))
    width = max(map(len, prompts)) + max_tokens

    def run(drafter: Drafter, prompts: Sequence[Sequence[int]], sampling: Sampling, rounds: int) -> _Run:
        speculator, state = _poisoned(target, *pad_prompts(prompts, width), drafter, sampling, max_tokens)
        return _Run(
            [info for _, info in itertools.islice(rounds_from(speculator, jit_prefill(speculator, state)), rounds)]
        )

    _check_declared_shape(*_poisoned(target, *pad_prompts(prompts, width), drafter, sampling, max_tokens))
    plain, together = run(Plain(), prompts, sampling, max_tokens), run(drafter, prompts, sampling, max_tokens)
    for info in together.rounds:
        _check_well_formed(info)
    for row, prompt in enumerate(prompts):
        if together.ids(row) != plain.ids(row):
            raise DrafterError(f"Row {row} differs from plain decoding: {together.ids(row)} and not {plain.ids(row)}")
        own = jax.tree.map(lambda x, row=row: np.asarray(x)[row : row + 1], sampling)
        alone, among_others = run(drafter, [prompt], own, _AUDITED_ROUNDS), _Run(together.rounds[:_AUDITED_ROUNDS])
        if (alone.runs(0), _trees(alone, 0)) != (among_others.runs(row), _trees(among_others, row)):
            raise DrafterError(f"Row {row} gets other drafts alone than in a batch, so something leaks between rows")

    if history_free:
        done = [min(_AUDITED_ROUNDS, len(together.runs(row)) - 1) for row in range(len(prompts))]
        longer = [[*prompt, *_Run(together.rounds[: done[row]]).ids(row)] for row, prompt in enumerate(prompts)]
        fresh = run(drafter, longer, sampling, 1)
        for row, rounds in enumerate(done):
            if _trees(fresh, row)[0] != _trees(together, row)[rounds]:
                raise DrafterError(f"After {rounds} rounds row {row} drafts otherwise than after a fresh prefill")

    return DrafterReport(
        greedy_tokens_per_round=together.tokens_per_round(temperatures == 0),
        sampled_tokens_per_round=together.tokens_per_round(temperatures > 0),
        deepest_path=max(int(info.path.length.max()) - 1 for info in together.rounds),
        later_branches=sum(_took_later_branch(info, row) for info in together.rounds for row in range(len(prompts))),
    )


def _poison(
    target: Target, prompts: jax.Array, lengths: jax.Array, drafter: Drafter, sampling: Sampling, max_tokens: int
) -> tuple[Speculator, State]:
    batch, width = prompts.shape
    pools = create_pools(target, drafter, batch=batch, max_length=width + max_tokens, page_size=_PAGE_SIZE)
    pools = jax.tree.map(lambda data: jnp.full_like(data, jnp.nan), pools)
    return begin(target, prompts, lengths, max_tokens=max_tokens, drafter=drafter, sampling=sampling, pools=pools)


_poisoned = jax.jit(_poison, static_argnames="max_tokens")


def _check_declared_shape(speculator: Speculator, state: State) -> None:
    def propose(speculator: Speculator, state: State) -> Tree:
        return speculator.drafter.propose(state.context(speculator, state.rows.running), state.memory)[0]

    tree, drafter = jax.eval_shape(propose, speculator, state), speculator.drafter
    if (tree.size, tree.max_depth) != (drafter.size, drafter.depth):
        raise DrafterError(
            f"The drafter declares {drafter.size} nodes and depth {drafter.depth}, "
            f"and proposes {tree.size} nodes and depth {tree.max_depth}"
        )


def _check_well_formed(info: RoundInfo) -> None:
    tree = info.tree
    for row in np.flatnonzero(info.path.length):
        depths = [0]
        for node, parent in enumerate(tree.parents[row, 1 : tree.live[row]], 1):
            if not 0 <= parent < node:
                raise DrafterError(f"Node {node} has the parent {parent}; a parent must come before its children")
            depths.append(depths[parent] + 1)
        if max(depths) > tree.max_depth or not 1 <= tree.live[row] <= tree.size:
            raise DrafterError(f"A tree has {tree.live[row]} live nodes and depth {max(depths)}, past what it declares")


def _trees(run: _Run, row: int) -> list[set[tuple[int, ...]]]:
    """Each round's drafts as a set of token paths, since rounding may reorder nodes of nearly equal score."""
    return [set(info.drafts(row)) for info in run.rounds if info.path.length[row]]


def _took_later_branch(info: RoundInfo, row: int) -> bool:
    parents = np.asarray(info.tree.parents[row])
    return any(parents[node] in parents[1:node] for node in info.path.nodes[row, 1 : info.path.length[row]])
