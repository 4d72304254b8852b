"""Each library that specjax depends on does its job. `make wheel` runs this at both ends of the allowed versions."""

import importlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import specjax
from specjax import LLM, SamplingParams
from specjax.bench.results.plots import draw
from specjax.bench.results.report import Report
from specjax.cli.install import unmet_requirements
from specjax.model.loading.conversion import convert
from specjax.serve import server
from specjax.serve.settings import ServerSettings
from specjax.train.fitting.optimiser import optimiser
from tests.tiny_checkpoints import GOLDEN, with_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    source = with_tokenizer(GOLDEN / "plain", tmp_path_factory.mktemp("source"))
    return str(convert(source, tmp_path_factory.mktemp("my modèl")))


@pytest.fixture(scope="module")
def llm(converted):
    """With the command's settings, so that they share compiled programs."""
    return LLM(converted, "ngram", adaptive=False, max_num_seqs=1)


def test_every_module_imports_and_doctor_accepts_the_versions():
    names = {module.name for module in pkgutil.walk_packages(specjax.__path__, "specjax.")}
    assert {"specjax.serve.app", "specjax.train.job"} <= names
    for name in sorted(names - {"specjax.__main__"}):  # a program of its own
        importlib.import_module(name)
    assert list(unmet_requirements()) == []


def test_the_command_answers_a_chat_under_a_grammar(converted):
    command = [Path(sys.executable).with_name("specjax"), "generate", converted, "Is it?", "--drafter", "ngram"]
    command += ["--no-adaptive", "--params", '{"choice": ["yes", "no"]}']
    env = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0 and done.stdout in ("yes\n", "no\n"), done.stderr
    assert "Compiling" in done.stderr


def test_the_next_token_is_that_of_transformers(llm):
    expected = np.load(GOLDEN / "plain" / "expected.npz")
    prompts = [expected["tokens"][0, :length].tolist() for length in range(1, 13)]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1))
    words = expected["logits"].shape[-1]  # the vocabulary is repeated
    assert [result.token_ids[0] % words for result in results] == expected["logits"][0, :12].argmax(-1).tolist()


def test_the_server_answers_and_counts(llm, monkeypatch):
    settings = ServerSettings(served_model_name="tiny", port=0)
    listener = server.listen(settings)
    listener.listen()
    monkeypatch.setattr(server, "listen", lambda _: listener)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def fetch(path, body=None):
        request = urllib.request.Request(url + path, body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=600) as response:
            return response.read().decode()

    def client():
        try:
            body = json.dumps({"model": "tiny", "prompt": "hi", "seed": 1, "max_tokens": 4}).encode()
            return json.loads(fetch("/v1/completions", body)), fetch("/metrics")
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    with ThreadPoolExecutor() as pool:
        asked = pool.submit(client)
        server.serve(llm, settings)
    reply, metrics = asked.result()
    assert reply["choices"][0]["text"] == llm.generate("hi", SamplingParams(seed=1, max_tokens=4))[0].text
    assert "specjax_" in metrics


def test_the_optimiser_follows_the_gradient():
    gradients = [np.eye(4, dtype=np.float32)[None], np.ones(4, np.float32)]
    rule = optimiser(["matrix", "vector"])
    changes, _ = jax.jit(lambda tree: rule.update(tree, rule.init(tree)))(gradients)
    assert all(np.array_equal(np.sign(change), each) for change, each in zip(changes, gradients, strict=True))


def test_a_lowered_program_can_be_saved():
    exported = jax.export.export(jax.jit(abs))(np.int32(0))
    assert jax.export.deserialize(exported.serialize()).call(np.int32(-2)) == 2


def test_a_benchmark_is_plotted(tmp_path):
    draw(Report.load(GOLDEN.parent / "bench-v1" / "prompts.json"), tmp_path)
    assert (tmp_path / "prompts.png").read_bytes().startswith(b"\x89PNG")
