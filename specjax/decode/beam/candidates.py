"""From the target's logits to each beam's candidates, through the controls that every row has."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.beam.choice import Candidates
from specjax.decode.controls.grammar import FsmTable, Progress
from specjax.decode.controls.history import History
from specjax.decode.rows import Rows
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.sampling.select import top_k
from specjax.decode.tree import Path
from specjax.kernels.invariant import logsumexp


@jax.named_scope("candidates")
def find_candidates(
    logits: Logits, rows: Rows, fsm_table: FsmTable, count: int
) -> tuple[Candidates, Logprobs, Bool[Array, " B"]]:
    """Each row's `count` best tokens, the likeliest for its logprobs, and whether its logits were sound.

    As in transformers, the controls act on logprobs, which are not normalised again.
    """
    controls = rows.controls
    assert controls and controls.grammar and controls.scoring
    grammar = controls.grammar
    top = controls.scoring.top
    logprobs = logits - logsumexp(logits)
    is_used = (rows.running & controls.used).any()

    def shape() -> Logits:
        shaped = lax.cond(
            controls.any_shaped(rows.running), lambda: controls.shape(logprobs, rows.history), lambda: logprobs
        )
        return grammar.mask(grammar.tables(fsm_table), grammar.progress.root, shaped, rows.history)

    def stops_at(tokens: Int[Array, " B"]) -> Bool[Array, " B"]:
        history = _with(rows, tokens).replace(logits=logits, answer_from=advanced(rows, tokens, fsm_table).answer_from)
        return controls.stops(history)[:, 0]

    shaped = lax.cond(is_used, shape, lambda: logprobs)[:, 0]
    is_sound = shaped < jnp.inf
    best, tokens = top_k(jnp.where(is_sound, shaped, -jnp.inf), count)
    stops = (tokens[..., None] == rows.stop_tokens[:, None]).any(axis=-1)
    stops = lax.cond(is_used, lambda: stops | jax.vmap(stops_at, 1, 1)(tokens), lambda: stops)
    likeliest = lax.cond(
        (rows.running & controls.scoring.wanted).any(),
        lambda: Logprobs.of(logits, tokens[:, :1], top),
        lambda: Logprobs.zeros(len(tokens), 1, top),
    )
    own: Float[Array, "B K"] = jnp.take_along_axis(logprobs[:, 0], tokens, axis=-1, mode="clip")
    return Candidates(tokens, own, best, stops), likeliest, is_sound.all(axis=-1)


def advanced(rows: Rows, tokens: Int[Array, " B"], fsm_table: FsmTable) -> Progress:
    """Of each row's grammar, after one more token."""
    assert rows.controls and rows.controls.grammar
    grammar = rows.controls.grammar
    return grammar.along(grammar.tables(fsm_table), grammar.progress.root, _path(tokens), _with(rows, tokens))


def _with(rows: Rows, tokens: Int[Array, " B"]) -> History:
    return rows.history.along(_path(tokens))


def _path(tokens: Int[Array, " B"]) -> Path:
    return Path(jnp.zeros_like(tokens[:, None]), tokens[:, None], jnp.ones_like(tokens))
