"""Which drafts stand. Each rule turns a tree and the target's logits into a path; greedy rows fare alike under all."""

import abc
import enum
import numbers
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.rows import Rows
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.vocabulary import Scores
from specjax.decode.tree import MAX_DEPTH, Path, Tree
from specjax.errors import ConfigError, DrafterError
from specjax.kernels.gather import take
from specjax.pytree import Struct, static

# Drafts are drawn with stream 0. A rule that does more than compare them needs noise that they have not seen.
_TEST_STREAM, _RESIDUAL_STREAM = 1, 2


class Fidelity(enum.StrEnum):
    """What a rule keeps of plain decoding."""

    TEXT = "same text"
    DISTRIBUTION = "same distribution"
    LOSSY = "changed distribution"
    SIMULATED = "simulated"


class Rule(Struct, abc.ABC):
    fidelity: ClassVar[Fidelity]
    needs_draws: ClassVar[bool] = False  # whether the tree must stay as it was drawn; see `Tree.drawn_from`

    @abc.abstractmethod
    def __call__(self, tree: Tree, logits: Logits, rows: Rows) -> Path: ...

    def without_cutoffs(self, tree: Tree, scores: Scores, rows: Rows) -> Path:
        """For rows that have none. A rule that needs only each node's best token can then leave the logits split."""
        return self(tree, scores.whole(), rows)

    def best_logits(self, scores: Scores, path: Path, rows: Rows) -> Float[Array, "B D"]:
        """At each node of its path, a logit that is finite only if the largest is, and none is NaN."""
        return scores.vocabulary.top(take(scores.logits, path.nodes), 1)[0][..., 0]


class SharedNoise(Rule):
    """Pick after each node the very token that plain decoding would, and keep the drafts that equal it."""

    fidelity = Fidelity.TEXT

    def __call__(self, tree: Tree, logits: Logits, rows: Rows) -> Path:
        return _matching(tree, rows.sampling.choose(logits, _positions(tree, rows), rows.running))

    def without_cutoffs(self, tree: Tree, scores: Scores, rows: Rows) -> Path:
        sampling, vocabulary = rows.sampling, scores.vocabulary
        noisy = sampling.noisy(sampling.tempered(scores.logits), _positions(tree, rows), vocabulary.token_ids)
        return _matching(tree, vocabulary.top(noisy, 1)[1][..., 0])

    def best_logits(self, scores: Scores, path: Path, rows: Rows) -> Float[Array, "B D"]:
        """An argmax takes NaN and infinity first, so the chosen token's logit tells, with no second pass over all."""
        if scores.is_split or rows.sampling.cutoffs:
            return super().best_logits(scores, path, rows)
        index = jnp.arange(len(path.nodes))[:, None], path.nodes, path.tokens
        return scores.logits.at[index].get(mode="clip", wrap_negative_indices=False)


class Rejection(Rule):
    """Try a node's children in turn, each with the odds p / q, and after a refusal go on with what is left of both."""

    fidelity = Fidelity.DISTRIBUTION
    needs_draws = True

    def __call__(self, tree: Tree, logits: Logits, rows: Rows) -> Path:
        if tree.drawn_from is None and tree.size > 1:
            raise DrafterError(
                "Rejection sampling needs drafts that are true draws, in a shape that is fixed beforehand. "
                "Use a model drafter with a chain or with `choices` that skip no rank, or another acceptance rule."
            )
        target = _probabilities(logits, rows)
        draft = rows.sampling.tempered(logits if tree.drawn_from is None else tree.drawn_from)
        coins = rows.sampling.stream(_TEST_STREAM).uniform(_positions(tree, rows), jnp.arange(tree.size))

        type Walk = tuple[Int[Array, " B"], Float[Array, "B V"], Float[Array, "B V"]]

        def visit(walk: Walk, node: Int[Array, ""]) -> tuple[Walk, Bool[Array, " B"]]:
            at, p, q_logits = walk
            token, q = tree.tokens[:, node], jax.nn.softmax(q_logits)
            tried = (tree.parents[:, node] == at) & (node > 0) & (node < tree.live)
            kept = tried & (take(coins, at)[:, node] * take(q, token) < take(p, token))

            def onward(if_kept: Array, if_refused: Array, otherwise: Array) -> Array:
                return jnp.where(kept[:, None], if_kept, jnp.where(tried[:, None], if_refused, otherwise))

            left = jnp.maximum(p - q, 0)
            mass = left.sum(axis=-1, keepdims=True)
            p = onward(target[:, node], jnp.where(mass > 0, left / mass, p), p)
            drawn = jnp.arange(q.shape[-1]) == token[:, None]
            q_logits = onward(draft[:, node], jnp.where(drawn, -jnp.inf, q_logits), q_logits)
            return (jnp.where(kept, node, at), p, q_logits), kept

        start = (jnp.zeros_like(tree.live), target[:, 0], draft[:, 0])
        (last, p, _), kept = lax.scan(visit, start, jnp.arange(tree.size))
        final = _draw_residual(p[:, None], take(_positions(tree, rows), last)[:, None], rows)
        return tree.deepest_path(kept.T, jnp.broadcast_to(final, tree.tokens.shape))


class Threshold(Rule):
    """SGLang's rule. A child stands if its probability reaches `single`, or if the sum of its own and its elder
    siblings', divided by `accumulated`, beats a coin. Lower values accept more, and bend the distribution more."""

    single: float = static(default=1.0)
    accumulated: float = static(default=1.0)
    fidelity = Fidelity.LOSSY

    def __post_init__(self) -> None:
        _check_between("single", self.single, 0, 1)
        _check_between("accumulated", self.accumulated, 0, 1)

    def __call__(self, tree: Tree, logits: Logits, rows: Rows) -> Path:
        target, positions, index = _probabilities(logits, rows), _positions(tree, rows), jnp.arange(tree.size)
        drafts = (index > 0) & (index < tree.live[:, None])
        own = _of_each_draft(target, tree)
        elder = (tree.parents[:, :, None] == tree.parents[:, None]) & (index < index[:, None]) & drafts[:, None]
        summed = own + jnp.sum(elder * own[:, None], axis=-1)
        coin = take(rows.sampling.stream(_TEST_STREAM).uniform(positions, index[:1])[..., 0], tree.parents)
        single, accumulated = _thresholds(rows, self.single, self.accumulated)
        passes = (own >= single) | (coin * accumulated < summed)

        # The walk ends where every child was refused, so the last token is drawn from the others.
        parents = jnp.where(drafts, tree.parents, tree.size)
        others = target.at[jnp.arange(len(parents))[:, None], parents, tree.tokens].set(0, mode="drop")
        first_to_pass = passes & ~jnp.any(elder & passes[:, None], axis=-1)
        return tree.deepest_path(first_to_pass, _draw_residual(others, positions, rows))


class Typical(Rule):
    """Medusa's rule. A draft stands if its probability is above `min(posterior_threshold, posterior_alpha *
    exp(-entropy))`. The longest such path wins, and among equals the likeliest."""

    posterior_threshold: float = static(default=0.09)
    posterior_alpha: float = static(default=0.3)
    fidelity = Fidelity.LOSSY

    def __post_init__(self) -> None:
        _check_between("posterior_threshold", self.posterior_threshold, 0, 1)
        _check_between("posterior_alpha", self.posterior_alpha, 0, 1)

    def __call__(self, tree: Tree, logits: Logits, rows: Rows) -> Path:
        target = _probabilities(logits, rows)
        entropy = jax.scipy.special.entr(target).sum(axis=-1)
        threshold, alpha = _thresholds(rows, self.posterior_threshold, self.posterior_alpha)
        bar = jnp.minimum(threshold, alpha * jnp.exp(-entropy))
        own = _of_each_draft(target, tree)
        final = _draw_residual(target, _positions(tree, rows), rows)
        return tree.deepest_path((own > take(bar, tree.parents)) | (own == 1), final, merit=jnp.log(own))


class Simulated(Rule):
    """For benchmarks: emit `length` tokens a round on average, whatever was drafted. The text means nothing."""

    length: float  # not static, so that a sweep over it compiles once
    fidelity = Fidelity.SIMULATED

    def __post_init__(self) -> None:
        if isinstance(self.length, numbers.Real) and not 1 <= self.length <= MAX_DEPTH + 1:  # not when it is traced
            raise ConfigError(f"The simulated length must be at least 1 and at most {MAX_DEPTH + 1}, not {self.length}")

    def __call__(self, tree: Tree, logits: Logits, rows: Rows) -> Path:
        coin = rows.sampling.stream(_TEST_STREAM).uniform(rows.lengths[:, None], jnp.arange(1))[:, 0, 0]
        length = jnp.minimum(jnp.int32(self.length) + (coin < self.length % 1), tree.max_depth + 1)
        # The last nodes stand in for the path, so that the commit has as much to move as it ever could.
        steps = jnp.arange(tree.max_depth + 1)
        nodes = jnp.broadcast_to(jnp.where(steps > 0, steps + tree.size - len(steps), 0), (len(length), len(steps)))
        # The tokens come from the real rule, so that all of its work is still done.
        real = SharedNoise()(tree, logits, rows)
        return Path(nodes, real.tokens, jnp.where(rows.speculate, length, 1))


def _thresholds(rows: Rows, *defaults: float) -> list[Float[Array, "#B 1"]]:
    """A row's own, or else the rule's."""
    own = jnp.zeros((1, 2)) if rows.draft_settings is None else rows.draft_settings.thresholds
    return jnp.split(jnp.where(own > 0, own, jnp.array(defaults, jnp.float32)), 2, axis=1)


def _matching(tree: Tree, choices: Int[Array, "B N"]) -> Path:
    return tree.deepest_path(tree.tokens == take(choices, tree.parents), choices)


def _positions(tree: Tree, rows: Rows) -> Int[Array, "B N"]:
    """Where the token after each node would stand."""
    return rows.lengths[:, None] + tree.depths()


def _probabilities(logits: Logits, rows: Rows) -> Float[Array, "B N V"]:
    certain = jax.nn.one_hot(logits.argmax(axis=-1), logits.shape[-1])
    sampled = jax.nn.softmax(rows.sampling.shaped(logits, rows.running))
    return jnp.where(rows.sampling.greedy[:, None, None], certain, sampled)


def _of_each_draft(target: Float[Array, "B N V"], tree: Tree) -> Float[Array, "B N"]:
    index = (jnp.arange(len(target))[:, None], tree.parents, tree.tokens)
    return target.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _draw_residual(weights: Float[Array, "B N V"], positions: Int[Array, "B N"], rows: Rows) -> Int[Array, "B N"]:
    return jnp.argmax(rows.sampling.stream(_RESIDUAL_STREAM).noisy(jnp.log(weights), positions), axis=-1)


def _check_between(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, numbers.Real) or not low < float(value) <= high:
        raise ConfigError(f"{name} must be above {low} and at most {high}, not {value!r}")
