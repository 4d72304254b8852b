"""From the target's logits to a path: the controls, then the acceptance rule, then stops and logprobs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from specjax.decode.controls.grammar import FsmTable, Progress
from specjax.decode.controls.pipeline import Controls
from specjax.decode.rows import Rows
from specjax.decode.sampling.accept import Rule
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.logprobs import Logprobs, Scoring
from specjax.decode.sampling.vocabulary import Scores
from specjax.decode.tree import Path, Tree
from specjax.kernels.gather import take
from specjax.pytree import Struct, from_words, to_words


class VerifyResult(Struct):
    """A path, and what holds at each of its tokens."""

    path: Path
    finite: Bool[Array, "B D"]
    stops: Bool[Array, "B D"]
    progress: Progress | None  # of the grammars, after the whole path
    logprobs: Logprobs | None

    def apply(self, rows: Rows, tree: Tree) -> tuple[Rows, Path]:
        """The rows with the path appended, and as much of the path as they took."""
        rows, path = rows.emit(tree, self.path, self.finite, self.stops)
        if (controls := rows.controls) and (grammar := controls.grammar):

            def newer(new: Array, old: Array) -> Array:
                return jnp.where((path.length > 0).reshape(-1, *[1] * (new.ndim - 1)), new, old)

            progress = jax.tree.map(newer, self.progress, grammar.progress)
            rows = rows.replace(controls=controls.replace(grammar=grammar.replace(progress=progress)))
        return rows, path


def sample_and_accept(rule: Rule, tree: Tree, scores: Scores, rows: Rows, fsm_table: FsmTable | None) -> VerifyResult:
    """Controls and cut-offs need all the logits, which a round that uses neither does not gather from its devices."""
    if (controls := rows.controls) is None and not scores.is_split:
        return _bare(rule, tree, scores, rows)

    def in_full() -> VerifyResult:
        if controls is None:
            return _bare(rule, tree, scores, rows)
        return _controlled(rule, tree, scores.whole(), rows, controls, fsm_table)

    return _packed_cond(
        (rows.running & (rows.sampling.cuts | (controls.used if controls else False))).any(),
        in_full,
        lambda: _bare(rule, tree, scores, rows.replace(sampling=rows.sampling.replace(cutoffs=None))),
    )


def _packed_cond[T](chosen: Bool[Array, ""], if_so: Callable[[], T], if_not: Callable[[], T]) -> T:
    """`lax.cond`, with the results in one array. A GPU's branch launches a kernel for each array that it returns."""
    results: list[T] = []

    def packed(branch: Callable[[], T]) -> Array:
        results.append(branch())
        return to_words(results[-1])

    words = lax.cond(chosen, lambda: packed(if_so), lambda: packed(if_not))
    return from_words(words, results[0])


def _bare(rule: Rule, tree: Tree, scores: Scores, rows: Rows) -> VerifyResult:
    path = rule(tree, scores.whole(), rows) if rows.sampling.cutoffs else rule.without_cutoffs(tree, scores, rows)
    finite = jnp.isfinite(rule.best_logits(scores, path, rows))
    scoring = rows.controls and rows.controls.scoring
    logprobs = Logprobs.zeros(len(finite), finite.shape[1], scoring.top) if scoring else None
    grammar = rows.controls.grammar if rows.controls else None
    return VerifyResult(path, finite, jnp.zeros_like(finite), grammar.progress if grammar else None, logprobs)


def _controlled(
    rule: Rule, tree: Tree, raw: Logits, rows: Rows, controls: Controls, fsm_table: FsmTable | None
) -> VerifyResult:
    history = rows.history.through(tree)
    logits = lax.cond(controls.any_shaped(rows.running), lambda: controls.shape(raw, history), lambda: raw)
    grammar = None if fsm_table is None else controls.grammar
    if grammar and fsm_table is not None:
        tables = grammar.tables(fsm_table)
        positions = grammar.positions(tables, history)
        logits = grammar.mask(tables, positions, logits, history)
    if controls.decay and rows.sampling.cutoffs:
        rows = rows.replace(sampling=rows.sampling.replace(cutoffs=controls.decay(rows.sampling.cutoffs, history)))
    result = _bare(rule, tree, Scores.of(logits), rows)

    emitted = rows.history.along(result.path).replace(logits=take(raw, result.path.nodes))
    if grammar:
        progress = grammar.along(tables, positions, result.path, emitted)
        result = result.replace(progress=progress)
        emitted = emitted.replace(answer_from=progress.answer_from)
    result = result.replace(stops=controls.stops(emitted))
    if scoring := controls.scoring:
        wanted, path = (rows.running & scoring.wanted).any(), result.path
        logprobs = lax.cond(wanted, lambda: _logprobs(scoring, path, raw, logits, rows), lambda: result.logprobs)
        result = result.replace(logprobs=logprobs)
    return result


def _logprobs(scoring: Scoring, path: Path, raw: Logits, logits: Logits, rows: Rows) -> Logprobs:
    processed = rows.sampling.at(path.nodes).shaped(take(logits, path.nodes), rows.running & scoring.processed)
    logits = jnp.where(scoring.processed[:, None, None], processed, take(raw, path.nodes))
    return Logprobs.of(logits, path.tokens, scoring.top)
