"""The main job on pretrained weights, through the Mosaic kernels, against transformers on the same card.

`SPECJAX_TEST_MODEL` names a local copy of SmolLM2-135M-Instruct, for a machine that cannot reach the hub.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from specjax import LLM, SamplingParams

pytestmark = pytest.mark.gpu

MODEL = os.environ.get("SPECJAX_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ANSWERS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Italy?": "Rome",
    "Write a Python function that adds two numbers.": "def ",
    "Repeat this sentence: The quick brown fox jumps over the lazy dog.": "fox",
}


@pytest.fixture(scope="module")
def theirs():
    """transformers' logits for a list of ids in a given dtype."""
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    models = {name: AutoModelForCausalLM.from_pretrained(MODEL, dtype=name).cuda() for name in ("float32", "bfloat16")}

    @torch.no_grad()
    def logits(ids, dtype):
        return models[dtype](torch.tensor([ids], device="cuda")).logits[0].float().cpu().numpy()

    return logits


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_answers_are_right_and_their_logits_as_near_float32_as_transformers_own_bfloat16(theirs):
    llm = LLM(MODEL, "suffix", adaptive=False, max_model_len=512, max_num_seqs=4)
    prompts = [llm.apply_chat_template([{"role": "user", "content": question}]) for question in ANSWERS]
    params = SamplingParams(temperature=0, max_tokens=96, logprobs=0, return_generation_logits=True)
    results = llm.generate(prompts, params)
    assert sum(result.stats.accepted for result in results) > 0
    assert any(result.finish_reason == "stop" for result in results)

    for result, word in zip(results, ANSWERS.values(), strict=True):
        prompt, new = result.prompt_token_ids, result.token_ids
        exact, rounded = (theirs(prompt + new, dtype)[len(prompt) - 1 : -1] for dtype in ("float32", "bfloat16"))
        rounding = np.abs(rounded - exact).max()
        print(repr(result.text), "error:", error(result.generation_logits, exact), "theirs:", error(rounded, exact))
        assert result.backend == "mosaic"
        assert word in result.text
        assert error(result.generation_logits, exact) < 1.5 * error(rounded, exact)

        # The logits above are from a second pass. The tokens and their logprobs are from the rounds themselves.
        chosen = exact[np.arange(len(new)), new]
        assert (exact.max(axis=-1) - chosen).max() <= rounding
        expected = chosen - np.logaddexp.reduce(exact, axis=-1)
        np.testing.assert_allclose([each.logprob for each in result.logprobs], expected, atol=rounding, rtol=0)


def test_the_command_answers_with_its_defaults():
    options = ["--drafter", "suffix", "--temperature", "0", "--json"]
    command = [sys.executable, "-m", "specjax", "generate", MODEL, "What is the capital of France?", *options]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout)
    assert (result["backend"], result["finish_reason"]) == ("mosaic", "stop")
    assert "Paris" in result["text"]
