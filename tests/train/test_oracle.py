"""Needs torch and specforge 0.2.0, whose head has the layout that SGLang serves."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import load_drafter
from specjax.model.checkpoint import load_model
from specjax.train.attention import Causal, Unrolled
from specjax.train.job import train
from specjax.train.settings import Settings
from tests.tiny_models import tiny_model

STEPS = 3


@jax.jit
def our_logits(target, head, tokens):
    """At each depth, from the last slot that has all its tokens."""
    positions = jnp.arange(tokens.shape[1])[None]
    states, cache = head.project(target(tokens, positions, Causal(), head.config.taps)[1], "xla"), Unrolled()
    logits = []
    for depth in range(STEPS):
        states, cache = head(target, states, jnp.roll(tokens, -depth - 1, axis=1), positions + depth, cache)
        logits.append(head.logits(target, states)[0, -STEPS - 1])
    return jnp.stack(logits)


def check_against_specforge(target, out, tokens):
    torch = pytest.importorskip("torch")
    specforge = pytest.importorskip("specforge.modeling.draft.llama3_eagle")
    from transformers import LlamaConfig, LlamaForCausalLM

    their_target = LlamaForCausalLM.from_pretrained(target, dtype=torch.float32)
    theirs, loading = specforge.LlamaForCausalLMEagle3.from_pretrained(
        out, config=LlamaConfig.from_pretrained(out), output_loading_info=True
    )
    assert (set(loading["missing_keys"]), set(loading["unexpected_keys"])) == ({"embed_tokens.weight"}, set())
    theirs.embed_tokens = their_target.model.embed_tokens

    outputs = json.loads((out / "config.json").read_text())["eagle_config"]["eagle_aux_hidden_state_layer_ids"]
    ids, expected = torch.tensor(tokens), []
    with torch.no_grad():
        hidden = their_target(ids[:, :-STEPS], output_hidden_states=True).hidden_states
        states = theirs.project_hidden_states(torch.cat([hidden[layer + 1] for layer in outputs], dim=-1))
        for _ in range(STEPS):
            count = states.shape[1]
            embedded = theirs.embed_input_ids(ids[:, 1 : count + 1])
            newest = theirs.backbone(embedded, states, None, None, torch.arange(count)[None])[:, -1:]
            expected.append(theirs.compute_logits(newest)[0, 0].numpy())
            states = torch.cat([states, newest], dim=1)

    model = load_model(target, "float32")
    head = load_drafter(out, model).head
    np.testing.assert_array_equal(theirs.t2d.nonzero()[:, 0], head.token_ids())
    np.testing.assert_allclose(our_logits(model, head, tokens), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_trained_head_loads_in_specforge_and_gives_our_logits(save_target, options, tmp_path):
    pytest.importorskip("specforge")
    target = save_target(tiny_model(vocab_size=320, max_positions=192, num_layers=8))
    train(target, tmp_path, Settings(**options))
    check_against_specforge(target, tmp_path, np.random.default_rng(0).integers(320, size=(1, 20)))
