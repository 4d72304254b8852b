"""The main job on pretrained weights, through the Mosaic kernels, against transformers on the same card.

`SPECJAX_TEST_MODEL` names a local copy of SmolLM2-135M-Instruct, for a machine that cannot reach the hub.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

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


@contextlib.contextmanager
def server(*options):
    """Yields a function that sends a body to a path, or with none, gets it."""
    command = [sys.executable, "-m", "specjax", "serve", MODEL, "--port", "0", "--served-model-name", "m", *options]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"SPECJAX_API_KEY": "k"}
    ) as process:
        try:
            log = ""
            while "/v1\n" not in log or "Every batch size is ready" not in log:
                line = process.stderr.readline()
                assert line, log
                log += line
            url = re.search(r"at (http://\S+)/v1\n", log)[1]
            threading.Thread(target=process.stderr.read, daemon=True).start()

            def send(path, body=None):
                headers = {"Authorization": "Bearer k", "Content-Type": "application/json"}
                request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers)
                with urllib.request.urlopen(request) as reply:
                    return reply.read().decode()

            yield send
        finally:
            process.kill()


def test_64_requests_at_once_on_too_few_pages_equal_their_solo_runs():
    topics = ["the sea", "a lost key", "sorting a list", "Rome", "bees", "a long winter", "prime numbers", "bread"]
    bodies = [
        {
            "model": "m",
            "messages": [
                {"role": "user", "content": "Take your time. " * (number % 9) + f"Write about {topics[number % 8]}."}
            ],
            "max_tokens": 200,
            "ignore_eos": True,
            "temperature": 0.7 * (number % 2),
            "top_p": 0.9,
            "seed": number,
            "logprobs": True,
            "top_logprobs": 2,
        }
        for number in range(64)
    ]
    with server(
        "--drafter", "suffix", "--max-num-seqs", "16", "--max-model-len", "512", "--kv-cache-tokens", "1024"
    ) as send:

        def answer(body):
            return json.loads(send("/v1/chat/completions", body))["choices"]

        with ThreadPoolExecutor(64) as pool:
            together = list(pool.map(answer, bodies))
        preemptions = float(re.search(r"^\S*preemptions_total (\S+)", send("/metrics"), re.MULTILINE)[1])
        alone = [answer(body) for body in bodies]
    print("preemptions:", preemptions, "tokens:", sum(len(each[0]["logprobs"]["content"]) for each in alone))
    assert [number for number in range(64) if together[number] != alone[number]] == []
    assert preemptions
