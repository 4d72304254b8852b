"""Heads built from the target's own layers. They miss its first token and are blurred, so they are often right."""

import dataclasses

import numpy as np
from flax import nnx

from specjax.decode import DynamicTree, StaticTree
from specjax.decode.drafters.eagle import EAGLE_CHOICES, Eagle
from specjax.model.draft.eagle import EagleConfig, abstract_head
from tests.decode.cases import Case
from tests.tiny_models import TINY, blurred, randomised, tiny_model

WIDTH = TINY.hidden_size
KEPT_IDS = np.delete(np.arange(TINY.vocab_size), [0, 7, 20])


def _head(**settings):
    return randomised(abstract_head(EagleConfig(target_hidden_size=WIDTH, final_norm=True, **settings), np.float32))


def _set(variable, value):
    variable.set_value(np.asarray(value, variable.dtype))


def eagle1_head(target):
    """`fc` passes on the token, and a little of the state."""
    head, copy = _head(version=1, layers=TINY, first_norm=True), blurred(target, 0.05)
    _set(head.fc.weight, np.hstack([np.eye(WIDTH), 0.01 * head.fc.weight[:, WIDTH:]]))
    head.first, head.later, head.norm = copy.layers[0], nnx.List(copy.layers[1:]), copy.norm
    return head


def eagle3_head(target):
    """The token can enter only through attention, so the first layer attends to its own slot and copies it."""
    layers = dataclasses.replace(TINY, num_layers=3, num_kv_heads=TINY.num_heads, qkv_bias=True)
    head = _head(version=3, layers=layers, taps=(0, 1, 2), draft_vocab_size=len(KEPT_IDS), norm_before_residual=True)
    first, copy = head.first, blurred(target, 0.05)

    # Equal, constant queries and keys score highest where RoPE has turned them alike.
    _set(first.attention.qkv.bias, np.repeat([20, 20, 0], WIDTH))
    _set(first.attention.qkv.weight, np.vstack([np.zeros((2 * WIDTH, 2 * WIDTH)), np.eye(WIDTH, 2 * WIDTH)]))
    _set(first.attention.out.weight, np.eye(WIDTH))
    _set(first.norm.weight, np.full(WIDTH, np.std(np.asarray(target.embedding.weight[...]))))
    _set(first.state_norm.weight, np.full(WIDTH, 0.01))
    _set(first.mlp.down.weight, np.zeros(first.mlp.down.weight.shape))

    for mine, theirs in zip(head.later, copy.layers, strict=True):
        queries, shared = np.split(np.asarray(theirs.attention.qkv.weight[...]), [WIDTH])
        repeated = shared.reshape(-1, TINY.head_dim, WIDTH).repeat(TINY.num_heads // TINY.num_kv_heads, axis=0)
        _set(mine.attention.qkv.weight, np.vstack([queries, *repeated]))
        _set(mine.attention.qkv.bias, np.zeros(3 * WIDTH))
        mine.norm, mine.attention.out, mine.mlp = theirs.norm, theirs.attention.out, theirs.mlp
    head.norm = copy.norm
    _set(head.head.weight, np.asarray(copy.head.weight[...])[KEPT_IDS])
    _set(head.offsets, KEPT_IDS - np.arange(len(KEPT_IDS)))
    return head


def _peagle():
    """No mask can foresee a random target. With four tokens, a tree of 40 nodes need not."""
    target = tiny_model(vocab_size=4)
    head = _head(version=3, layers=target.config, taps=(0, 1, 2), windows=(11, None), mask_token_id=3)
    return target, Eagle(DynamicTree(depth=4, top_k=4, size=40), head)


def _pair(shape, build_head, window=None):
    return lambda: (tiny_model(), Eagle(shape, build_head(tiny_model()), window))


# EAGLE-2 is the network of the first case with the tree of the second.
EAGLE_1 = Case("eagle-1-window", _pair(StaticTree(EAGLE_CHOICES), eagle1_head, window=45), branches=True)
CASES = [
    EAGLE_1,
    Case("eagle-3", _pair(DynamicTree(depth=4, top_k=3, size=14), eagle3_head), branches=True),
    Case("p-eagle", _peagle, branches=True, slow=True),
]
