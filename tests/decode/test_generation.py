"""The pure `generate`, and what it compiles to."""

import re

import jax
import numpy as np
import pytest
import scipy.special

from specjax.decode import DraftModel, DynamicTree, Sampling, Status, create_pools, generate, jit_generate, pad_prompts
from specjax.errors import RequestError
from tests.decode.reference import logits_of
from tests.tiny_models import tiny_model

SHAPE = DynamicTree(depth=2, top_k=2, size=5)
TARGET = tiny_model(max_positions=20, num_layers=1)
# Its embedding is padded further than the target's, and it has far fewer positions than the rows will reach.
DRAFTER = DraftModel(SHAPE, tiny_model(vocab_size=40, max_positions=4, num_layers=1))
PROMPTS = [[3, 4, 5], [1] * 17, [1] * 20, [], [1] * 21, [3, 32], [-1]]


def arguments():
    """Device arrays, with a pool that dwarfs everything else."""
    pools = create_pools(TARGET, DRAFTER, batch=100, max_length=1000)
    prompts, lengths = jax.device_put(pad_prompts(PROMPTS))
    return (TARGET, prompts, lengths), {"drafter": DRAFTER, "sampling": Sampling.create(len(PROMPTS)), "pools": pools}


@pytest.fixture(scope="module")
def compiled():
    args, kwargs = arguments()
    return jit_generate.lower(*args, max_tokens=8, **kwargs).compile()


def test_rows_end_at_their_limit_or_the_contexts_and_bad_ones_say_so(compiled):
    args, kwargs = arguments()
    generation = compiled(*args, **kwargs)
    assert generation.status.tolist() == [Status.LENGTH] * 3 + [Status.BAD_PROMPT] * 4
    assert generation.lengths.tolist() == [8, 3, 0, 0, 0, 0, 0]
    assert (np.asarray(generation.tokens) >= 0).sum(axis=1).tolist() == generation.lengths.tolist()
    new = generation.tokens[0].tolist()
    assert np.argmax(logits_of(TARGET, np.array([PROMPTS[0] + new]))[0, 2:-1], axis=-1).tolist() == new


def test_the_program_never_calls_the_host(compiled):
    host = r"callback|infeed|outfeed|is_host_transfer"
    assert " while(" in compiled.as_text()
    assert not re.search(host, re.sub(r"^.*FileNames.*?\n\n(?=%)", "", compiled.as_text(), flags=re.S))
    assert re.search(host, jax.jit(lambda x: jax.debug.print("{}", x)).lower(1).compile().as_text())


def test_it_runs_under_a_transfer_guard_and_updates_the_pools_in_place(compiled):
    args, kwargs = arguments()
    pools = [pool.data for pool in kwargs["pools"].each()]
    addresses, size = [pool.unsafe_buffer_pointer() for pool in pools], min(pool.nbytes for pool in pools)
    with jax.transfer_guard("disallow"):
        generation = jax.block_until_ready(compiled(*args, **kwargs))
    assert [pool.data.unsafe_buffer_pointer() for pool in generation.pools.each()] == addresses
    assert compiled.memory_analysis().temp_size_in_bytes < size / 2  # so no copy of one is made on the way


@pytest.mark.parametrize(
    ("prompts", "lengths", "options", "message"),
    [
        (np.ones(3, int), np.ones(1, int), {}, r"shape \[batch, width\]"),
        (np.ones((1, 3)), np.ones(1, int), {}, "integers"),
        (np.ones((2, 3), int), np.ones(1, int), {}, r"shape \[2\]"),
        (np.ones((2, 3), int), np.ones(2, int), {"sampling": Sampling.create(1)}, "for 1 rows"),
        (np.ones((1, 3), int), np.ones(1, int), {"max_tokens": 0}, "max_tokens"),
    ],
)
def test_bad_shapes_are_refused_before_tracing(prompts, lengths, options, message):
    with pytest.raises(RequestError, match=message):
        generate(TARGET, prompts, lengths, **{"max_tokens": 4} | options)


def test_scores_come_back_as_arrays_and_equal_one_pass_with_no_cache():
    options = {
        "logprobs": 2,
        "prompt_logprobs": 1,
        "return_logits": True,
        "sampling": Sampling.create(2, temperature=1),
    }
    out = jax.device_get(jit_generate(TARGET, *pad_prompts([[3, 4, 5, 6], [7, 8]]), max_tokens=5, **options))
    for row, prompt in enumerate([[3, 4, 5, 6], [7, 8]]):
        tokens, first = prompt + out.tokens[row].tolist(), len(prompt) - 1
        logits = np.asarray(logits_of(TARGET, np.array([tokens + [0] * (11 - len(tokens))])))[0, : len(tokens) - 1]
        logprobs = scipy.special.log_softmax(logits, axis=-1)
        chosen = logprobs[np.arange(len(logits)), tokens[1:]]
        np.testing.assert_allclose(out.logits[row, : len(logits)], logits, atol=1e-4)
        np.testing.assert_allclose(out.logprobs.chosen[row], chosen[first:], atol=1e-4)
        np.testing.assert_allclose(out.prompt_logprobs.chosen[row, :first], chosen[:first], atol=1e-4)
        np.testing.assert_array_equal(out.logprobs.top_ids[row], np.argsort(-logits[first:])[:, :2])
