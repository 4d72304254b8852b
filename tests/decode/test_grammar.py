"""The device's automaton against the host's."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode import Tree
from specjax.decode.controls import grammar as grammar_module
from specjax.decode.controls.grammar import Grammar, cells_of
from specjax.decode.controls.history import History
from specjax.decode.drafting.grammar_guide import GrammarGuide
from specjax.grammar.limits import MAX_NESTING
from tests.grammar_walks import compile_with
from tests.tiny_tokenizers import byte_level

ADDED = ['["', '"]', '"]]', "]]]]", "]]]]]", '"],["', "[[", "[[[[", "aaa", '","', "],", "[1,1]", '"a"']
ARRAY = {"type": "array", "items": {"$ref": "#"}, "maxItems": 3}
SCHEMA = {"anyOf": [ARRAY, {"type": "string", "minLength": 2, "maxLength": 5}, {"const": 1}]}
PARENTS = [0, 0, 0, 1, 1, 3, 5, 2]
OFFSET = 7


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_level(260).backend_tokenizer
    tokenizer.add_tokens(ADDED)
    return tokenizer


@pytest.fixture(scope="module")
def automaton(tokenizer):
    return compile_with(tokenizer, tokenizer.get_vocab_size())("json_schema", SCHEMA)


def on_device(grammar, fsm_table, tree, token_ids):
    one = jnp.ones(1, int)
    tables = grammar.tables(fsm_table)
    positions = grammar.positions(tables, History.at_root(one[None], one, one).through(tree))
    return positions, positions.allows(tables, token_ids)


@pytest.mark.parametrize("is_cpu", [True, False], ids=["looped", "unrolled"])
def test_every_node_has_the_position_and_the_mask_of_its_own_path(tokenizer, automaton, monkeypatch, is_cpu):
    monkeypatch.setattr(grammar_module, "device_profile", lambda: SimpleNamespace(is_cpu=is_cpu))
    compiled = jax.jit(lambda *arguments: on_device(*arguments))
    random = np.random.default_rng(0)
    fsm_table = np.append(np.zeros(OFFSET, np.int32), cells_of(automaton))
    ids = np.array([tokenizer.token_to_id(token) for token in [*ADDED, *'[]",a1']])
    lost = 0
    for depth in [*range(8), *range(MAX_NESTING - 4, MAX_NESTING)] * 8:
        output = [tokenizer.token_to_id("[")] * depth
        grammar = Grammar.of_row(automaton, OFFSET, 1, output)
        tokens, expected = [0], [automaton.after(output)]
        for parent in PARENTS[1:]:
            legal = ids[automaton.allowed(expected[parent])[ids]] if expected[parent] else ids
            tokens.append(random.choice(legal if legal.size and random.random() < 0.95 else ids))
            expected.append(expected[parent] and automaton.after(tokens[-1:], expected[parent]))
        tree = Tree(np.int32([tokens]), np.int32([PARENTS]), np.int32([len(tokens)]), max_depth=4)
        found, masks = jax.device_get(compiled(grammar, fsm_table, tree, np.arange(len(automaton.classes))))
        for node, position in enumerate(expected):
            if position is None:
                lost += 1
                assert found.states[0, node] == -1 and masks[0, node].all()
                continue
            frames = np.column_stack([found.sites[0, node], found.counts[0, node]])[: found.tops[0, node] + 1]
            assert (found.states[0, node], tuple(map(tuple, frames.tolist()))) == position
            np.testing.assert_array_equal(masks[0, node], automaton.allowed(position))
    assert 10 < lost < 300


def test_a_drafter_keeps_its_state_through_a_frame_that_it_saw_pushed(tokenizer, automaton):
    @jax.jit
    def step(guide, states, token):
        after = guide.step(states, token)
        return after, guide.allows(after, jnp.arange(len(automaton.classes)))[0, 0]

    output = [tokenizer.token_to_id(token) for token in ("[[", '"')]
    guide = jax.jit(GrammarGuide.of)(Grammar.of_row(automaton, 0, 1, output), cells_of(automaton))
    states, known = guide.root, []
    for token in map(tokenizer.token_to_id, ["aaa", '","', "aaa", '"', "]", "]"]):
        output.append(token)
        states, mask = step(guide, states, np.int32([[token]]))
        assert (mask >= automaton.allowed(automaton.after(output))).all()
        known.append(not mask.all())
    assert known == [True, True, True, True, False, False]
