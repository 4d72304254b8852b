import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from specjax.decode import Chunk, Context, Memory, Sampling, StaticTree, Status, pad_prompts
from specjax.decode.drafters.sparse import Sparse
from specjax.decode.generation import begin
from specjax.decode.loop import prefill
from specjax.decode.round import speculative_round
from specjax.decode.stepper import rounds_from
from specjax.errors import DrafterError
from specjax.model.layers.rope import RopeConfig, YarnScaling
from specjax.pytree import Struct
from tests.tiny_models import tiny_model

CHAIN, BUDGET, SINKS, OBSERVED = StaticTree.chain(4), 48, 8, 32
SNAPKV = Sparse(CHAIN, budget=BUDGET, sinks=SINKS, selection="snapkv")
WIDTH, MAX_TOKENS = 160, 60
PLANTED = 31


@jax.jit
def prefilled(target, drafter, prompts, lengths):
    sampling = Sampling.create(2, temperature=np.float32([0, 1]), seed=np.arange(2))
    speculator, state = begin(target, prompts, lengths, max_tokens=MAX_TOKENS, drafter=drafter, sampling=sampling)
    return speculator, prefill(speculator, state, 90)  # longer than the ring, and than the room after it


def start(target, drafter, prompts):
    """A greedy row and one at temperature 1."""
    return prefilled(target, drafter, *pad_prompts(prompts, WIDTH))


def random_prompts(*lengths):
    return [np.random.default_rng(length).integers(PLANTED, size=length).tolist() for length in lengths]


def by_slot(pages):
    """[layers, pages, 2, Hkv, page_size, D] as [layers, Hkv, slots, 2 * D]."""
    layers, _, _, heads, _, dim = pages.shape
    return pages.transpose(0, 3, 1, 4, 2, 5).reshape(layers, heads, -1, 2 * dim)


def kept(state, row):
    """For each layer and head, the positions whose entries the drafter holds."""
    full = by_slot(np.asarray((state.memory.pool or state.pools[0]).data)[:, np.asarray(state.pages[0].table)[row]])
    own = by_slot(np.asarray(state.memory.rows.cache.data)[row, :, 1:])
    cached = np.asarray(state.rows.cached)[row]
    equal = (own[:, :, : min(cached, BUDGET), None] == full[:, :, None, :cached]).all(axis=-1)
    assert (equal.sum(axis=-1) == 1).all()
    return np.sort(equal.argmax(axis=-1))


class Dense(Struct):
    """Causal attention with no cache, which keeps each layer's weights."""

    weights: tuple = ()
    backend = "xla"

    def for_layer(self, layer, window, sinks):
        return self

    def attend(self, layer, heads):
        queries, keys, values = heads.rotated()
        keys, values = (jnp.repeat(x, queries.shape[2] // x.shape[2], axis=2) for x in (keys, values))
        scores = jnp.einsum("bqhd,bthd->bhqt", queries, keys) / queries.shape[-1] ** 0.5
        weights = jax.nn.softmax(scores, where=np.tri(scores.shape[-1], dtype=bool))
        return jnp.einsum("bhqt,bthd->bqhd", weights, values), Dense((*self.weights, weights))


@jax.jit
def dense(model, tokens):
    final, _, cache = model(tokens[None], jnp.arange(len(tokens))[None], Dense())
    return final[0], jnp.concatenate(cache.weights)


def ranked(model, prompt):
    """SnapKV's order of the tokens before the observed ones, best first, for each layer and key head."""
    cached, config = len(prompt) - 1, model.config
    weights = np.asarray(dense(model, np.resize(prompt, WIDTH))[1])[
        :, :, cached - OBSERVED : cached, : cached - OBSERVED
    ]
    votes = weights.reshape(config.num_layers, config.num_kv_heads, -1, cached - OBSERVED).sum(axis=2)
    return np.argsort(-np.apply_along_axis(np.convolve, -1, votes, np.ones(5) / 5, "same"))


@pytest.fixture(params=["target", pytest.param("small model", marks=pytest.mark.slow)])
def snapkv(request):
    return SNAPKV if request.param == "target" else SNAPKV.replace(model=tiny_model())


def test_a_budget_that_covers_the_context_accepts_everything(snapkv):
    rounds = rounds_from(*start(tiny_model(), snapkv, random_prompts(1, 12)))
    assert [next(rounds)[1].path.length.tolist() for _ in range(8)] == [[5, 5]] * 8


def test_snapkv_keeps_what_numpy_chooses_and_new_text_evicts_the_worst_first(snapkv):
    target, prompts = tiny_model(), random_prompts(150, 70)
    orders = [ranked(target, prompt) for prompt in prompts]
    speculator, first = start(target, snapkv, prompts)
    for state in [first, *(state for state, _ in rounds_from(speculator, first))]:
        for row, (prompt, order) in enumerate(zip(prompts, orders, strict=True)):
            cached = np.asarray(state.rows.cached)[row]
            recent = min(OBSERVED + cached - (len(prompt) - 1), BUDGET - SINKS)
            held = kept(state, row)
            np.testing.assert_array_equal(held[..., :-recent], np.sort(order[..., : BUDGET - recent]))
            assert (held[..., -recent:] == np.arange(cached - recent, cached)).all()


def retriever():
    """Every head attends to the token `PLANTED` alone, wherever it is."""
    model = tiny_model()
    embedding = np.array(model.embedding.weight[...])
    embedding[:, :2], embedding[PLANTED, 1] = (1, 0), 3
    model.embedding.weight.set_value(jax.device_put(embedding))
    for layer in model.layers:
        qkv = np.array(layer.attention.qkv.weight[...]).reshape(8, 8, -1)
        # Elements 3 and 7 of a head turn slowest with the position.
        qkv[:4] = qkv[4:6, [3, 7]] = 0
        qkv[:4, 3, 0] = qkv[4:6, 3, 1] = 10
        layer.attention.qkv.weight.set_value(jax.device_put(qkv.reshape(64, -1)))
        for linear in (layer.attention.out, layer.mlp.down):
            linear.weight.set_value(
                jax.device_put(np.asarray(linear.weight[...]) * np.float32(np.arange(32) > 1)[:, None])
            )
    return model


def test_snapkv_keeps_a_planted_token_that_the_window_loses():
    prompts = random_prompts(150, 120)
    prompts[0][40] = prompts[1][40] = PLANTED
    _, window = start(retriever(), SNAPKV.replace(selection="window"), prompts)
    assert (kept(window, 0) == [*range(SINKS), *range(149 - (BUDGET - SINKS), 149)]).all()

    rounds = rounds_from(*start(retriever(), SNAPKV, prompts))
    state, info = next(rounds)
    assert all((kept(state, row) == 40).any(axis=-1).all() for row in range(2))
    assert info.path.length.tolist() == [5, 5]


def test_a_small_model_sees_sinks_and_window_as_one_short_text():
    # In one layer a key depends on no other token, so the cache must equal that of the short text.
    # With YaRN, moving a key must not lengthen it again.
    model = tiny_model(seed=1, num_layers=1, rope=RopeConfig(scaling=YarnScaling(4.0, 64), attention_factor=1.2))
    drafter, context = Sparse(CHAIN, model, BUDGET, SINKS), Context(None, None, None, np.ones(2, bool), "xla")
    memory = Memory(drafter.create_memory(None, 2), drafter.create_pool(None, num_pages=100, page_size=64))
    assert memory.pool.data.size == 0

    texts, cached, take_in = np.int32(random_prompts(400, 400)), np.int32([0, 0]), jax.jit(Sparse.prefill)
    for counts in np.int32([[0, 5], [90, 2], [1, 41], [5, 1], [0, 3], [70, 90], [3, 39], [2, 4]]):
        tokens = np.stack([text[at : at + 91] for text, at in zip(texts, cached, strict=True)])
        memory = take_in(drafter, context, memory, Chunk(cached, counts, tokens, None))
        for text, at, count, root in zip(texts, cached, counts, np.asarray(memory.rows.root), strict=True):
            short = np.delete(text[: at + count + 1], range(SINKS, at - (BUDGET - SINKS)))
            expected = np.asarray(dense(model, np.resize(short, WIDTH))[0])[len(short) - 1]
            np.testing.assert_allclose(root, expected, atol=1e-4)
        cached = cached + counts


def test_rows_that_are_not_running_keep_their_cache():
    speculator, state = start(tiny_model(), SNAPKV, random_prompts(150, 70))
    state = state.replace(
        rows=state.rows.replace(status=jax.device_put(np.int32([Status.OUT_OF_PAGES, Status.RUNNING])))
    )
    after, _ = next(rounds_from(speculator, state))
    old, new = (np.asarray(each.memory.rows.cache.data)[:, :, 1:] for each in (state, after))
    assert (old == new).all(axis=tuple(range(1, old.ndim))).tolist() == [True, False]


def operations(jaxpr, repeats=1):
    """How often each primitive gives each shape, with scans multiplied out."""
    counts = collections.Counter()
    for equation in jaxpr.eqns:
        if inner := list(jaxprs_in_params(equation.params)):
            counts += sum(
                (operations(each, repeats * equation.params.get("length", 1)) for each in inner),
                start=collections.Counter(),
            )
        elif equation.primitive.name != "reshape":
            for out in equation.outvars:
                counts[equation.primitive.name, out.aval.shape] += repeats
    return counts


def abstract(drafter, context):
    prompts = np.zeros((3, context), np.int32), np.ones(3, np.int32)
    return jax.eval_shape(functools.partial(begin, max_tokens=context), tiny_model(), *prompts, drafter=drafter)


@pytest.mark.parametrize("drafter", [SNAPKV, Sparse(CHAIN, tiny_model(), BUDGET)], ids=["target", "small model"])
def test_the_work_of_drafting_and_committing_does_not_depend_on_the_context(drafter):
    def draft_and_commit(speculator, state):
        context, cached = state.context(speculator, state.rows.running), state.rows.cached
        tree, memory = speculator.drafter.propose(context, state.memory)
        return tree, speculator.drafter.commit(
            context, memory, Chunk(cached, cached, state.rows.window(cached, 6), None)
        )

    short, long = (
        operations(jax.make_jaxpr(draft_and_commit)(*abstract(drafter, size)).jaxpr) for size in (256, 2**15)
    )
    assert short == long


def test_a_round_is_four_passes_and_a_verify_and_never_rewrites_the_cache():
    speculator, state = abstract(SNAPKV, 256)
    counts, cache = operations(jax.make_jaxpr(speculative_round)(speculator, state).jaxpr), state.memory.rows.cache.data
    assert state.memory.pool is None
    assert sum(count for (name, _), count in counts.items() if name == "cos") == 5  # one rotation a pass
    assert {name for name, shape in counts if np.prod(shape) == cache.size} == {
        "scatter",
        "ffi_call",
    }  # both write in place


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"selection": "h2o"}, "selection must be"),
        ({"budget": 0}, "budget must be"),
        ({"budget": 32, "selection": "snapkv"}, "budget must be an integer from 33"),
        ({"sinks": 512}, "sinks must be an integer from 0 to 511"),
        ({"sinks": 481, "selection": "snapkv"}, "sinks must be an integer from 0 to 480"),
    ],
)
def test_refuses_bad_settings(settings, named):
    with pytest.raises(DrafterError, match=named):
        Sparse(CHAIN, **settings)
