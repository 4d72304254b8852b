"""A request's own settings for drafting, checked against the engine's drafter and rule."""

from collections.abc import Sequence
from typing import NamedTuple

from specjax.decode.drafting.drafter import Drafter
from specjax.decode.drafting.shapes import MAX_BRANCHING, ShapedDrafter, StaticTree
from specjax.decode.sampling.accept import Rule, Threshold, Typical
from specjax.engine.params.sampling import SamplingParams
from specjax.errors import DrafterError, RequestError

type Ranks = tuple[int, ...]

_THRESHOLDS = {
    Threshold: ("accept_threshold_single", "accept_threshold_accumulated"),
    Typical: ("posterior_threshold", "posterior_alpha"),
}


class Drafting(NamedTuple):
    choices: tuple[Ranks, ...] = ()  # each rank counts only the siblings that the drafter's tree has
    thresholds: tuple[float, ...] = (0, 0)  # 0 is the rule's own

    @classmethod
    def of(cls, params: SamplingParams, drafter: Drafter, rule: Rule) -> "Drafting":
        if (params.num_speculative_tokens or 0) >= drafter.size:
            raise RequestError(
                f"num_speculative_tokens is {params.num_speculative_tokens}, "
                f"and this engine's drafter makes at most {drafter.size - 1} drafts"
            )
        choices = () if params.tree_choices is None else _choices(params.tree_choices, drafter, rule)
        return cls(choices, _thresholds(params, rule))


def _thresholds(params: SamplingParams, rule: Rule) -> tuple[float, ...]:
    found: tuple[float, ...] = (0, 0)
    for kind, names in _THRESHOLDS.items():
        if isinstance(rule, kind):
            found = tuple(getattr(params, name) or 0 for name in names)
        elif given := [name for name in names if getattr(params, name) is not None]:
            raise RequestError(f"{given[0]} is for an engine whose acceptance rule is {kind.__name__.lower()}")
    return found


def _choices(choices: Sequence[Sequence[int]], drafter: Drafter, rule: Rule) -> tuple[Ranks, ...]:
    try:
        tree = StaticTree([[int(rank) for rank in path] for path in choices])
    except DrafterError as error:
        raise RequestError(f"In tree_choices: {error}") from None
    if rule.needs_draws and not tree.draws_in_order:
        raise RequestError("Under rejection sampling, tree_choices may skip no rank")
    shape = drafter.shape if isinstance(drafter, ShapedDrafter) else None
    for what, asked, most in (
        ("drafts", tree.size - 1, drafter.size - 1),
        ("levels", tree.depth, drafter.depth),
        ("ranks", tree.branching, shape.branching if shape else MAX_BRANCHING),
    ):
        if asked > most:
            raise RequestError(f"tree_choices has {asked} {what}, and this engine's drafter has at most {most}")
    if not isinstance(shape, StaticTree):
        return tree.choices
    if missing := [list(path) for path in tree.choices if path not in shape.choices]:
        raise RequestError(f"tree_choices has the path {missing[0]}, which this engine's static tree lacks")

    def elders(path: Ranks) -> int:
        return sum((*path[:-1], rank) in shape.choices for rank in range(path[-1]))

    return tuple(tuple(elders(path[:end]) for end in range(1, len(path) + 1)) for path in tree.choices)
