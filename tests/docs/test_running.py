"""Every example, run in a folder that has a tiny stand-in under the name of each model and file that the docs use."""

import contextlib
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import soundfile
from jax import numpy as jnp

from specjax.cli import main
from specjax.model import registry
from specjax.model.draft.export import export_medusa
from specjax.model.draft.medusa import random_medusa
from specjax.model.saving import save_model
from tests.docs.pages import PAGES, PROGRAMS, ROOT, blocks, commands, page_id
from tests.tiny_loras import write_lora
from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import EOS, byte_level
from tests.train.learnable import learnable_model

pytestmark = pytest.mark.slow

# An example that has one of these words is only read, by test_reading.py.
NOT_RUN = {
    "make ": "It builds an environment, and runs these tests",
    "pytest ": "It runs other tests",
    "tests.surface": "It writes to the checkout; tests/test_surface.py runs all but that",
    "tensor_parallel_size=8": "It needs 8 devices; tests/engine/test_parallel.py has virtual ones",
    "pipeline_parallel_size=2": "It needs 8 devices; tests/engine/test_parallel.py has virtual ones",
    "--coordinator": "It needs two hosts; tests/engine/test_parallel.py has two processes",
    "Runner.run_sync": "Random weights never end a reply, which the SDK takes for an error; tests/serve runs agents",
    "import torch": "It needs torch",
    "jq ": "It needs jq and Spec-Bench's articles",
    "scripts/measure_": "It takes the page's figures, at sizes that cannot be made smaller",
    "scripts/benchmark_encoder_decoder.py": "It times published models on 30 seconds of speech",
    "scripts/benchmark_image_step.py": "It writes 18 GB of weights, and needs a GPU",
    "--model gpt-oss-20b": "It builds 14 GB of weights, and needs a GPU",
    "scripts/rehearse.py": "It trains a model of 105M parameters, which needs a GPU",
}
PAGES_NOT_RUN = {"performance": "Its commands are sized for an H100; those of benchmark.md run the same modes"}

MODELS = (
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    "lmsys/vicuna-7b-v1.3",
)
WITH_ENCODERS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "media/idefics3",
    **{f"openai/whisper-{size}": "seq2seq/whisper" for size in ("tiny", "small")},
    **{f"google/flan-t5-{size}": "seq2seq/flan-t5" for size in ("small", "base")},
}
REPLACED = {
    '"longest_edge": 1024': '"longest_edge": 32',
    "llama-3.1-8b": MODELS[0],
    "meta-llama/Llama-3.1-8B-Instruct": str(ROOT / "tests/golden/dflash/target"),
    "path/to/dflash": str(ROOT / "tests/golden/dflash/z-lab"),
    "Qwen/Qwen3-8B": str(ROOT / "tests/golden/training-v1/target"),
    "path/to/eagle3": str(ROOT / "tests/golden/training-v1/eagle3"),
    "(20, 576)": "(20, 32)",
    "max_num_seqs=4": "max_num_seqs=1",
    "port=8000": "port=0",
}
# These are added to a command, and of two values for a flag the last counts.
SMALLER = {
    "serve": "--port 0 --max-num-seqs 1 --no-adaptive",
    "train": "--examples 64 --max-length 128 --batch-size 4 --depth 2 --epochs 8 --trials 0",
    "bench rounds": "--context 64 --batch 1 --no-first-token",
    "bench kernel": "--context 64 --batch 1 --nodes 1",
    "bench prompts": "--max-tokens 4",
    "bench serve": "--concurrency 1 --requests 2 --context 16 --max-tokens 4",
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    model = tiny_model(num_layers=1, vocab_size=320, max_positions=2048, eos_token_ids=(EOS,))
    for name in MODELS:
        save_model(model, folder / name)
        byte_level().save_pretrained(folder / name)
    export_medusa(random_medusa(model.config, jnp.float32), folder / "path/to/medusa")
    own = shutil.copytree(ROOT / "tests/golden/families/qwen3", folder / "path/to/my-model") / "config.json"
    renamed = {"model_type": "my_model", "architectures": ["MyModelForCausalLM"]}
    own.write_text(json.dumps(json.loads(own.read_text()) | renamed))
    for name, case in WITH_ENCODERS.items():
        shutil.copytree(ROOT / "tests/golden" / case, folder / name)
    shutil.copy(ROOT / "tests/golden/real_media/shapes.png", folder / "photo.jpg")
    soundfile.write(folder / "talk.wav", jnp.sin(jnp.arange(16_000) / 9), 16_000)
    write_lora(folder / "my-adapter", model, seed=0)
    for name in ("questions", "eight", "mt_bench"):
        (folder / f"{name}.jsonl").write_text(json.dumps({"category": "science", "turns": ["Why?"]}))
    return folder


@pytest.fixture(autouse=True)
def in_a_fresh_folder(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))  # a page registers one
    threshold = jax.config.jax_persistent_cache_min_compile_time_secs
    yield
    jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)  # the commands lower it


@contextlib.contextmanager
def serving(*arguments):
    """Python with these arguments, from when it listens. Yields its address."""
    shared = {"PYTHONPATH": str(ROOT), "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir}
    environment = os.environ | shared | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with subprocess.Popen([sys.executable, *arguments], env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (address := re.search(r"Serving .* at http://(\S+)/v1", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield address[1]
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0


class Reader:
    """Runs a page from top to bottom. Its Python blocks share their names, and its server stays up to the end."""

    def __init__(self, stack):
        self._stack, self._names, self._address = stack, {}, None

    def python(self, text):
        text = self._replaced(text)
        if "serve(" in text:
            with serving("-c", text):
                return
        exec(text, self._names)

    def command(self, words):
        program, *arguments = map(self._replaced, words)
        assert program == "specjax", "Run it here, or give the reason in NOT_RUN"
        arguments += SMALLER.get(" ".join(arguments[: 2 if arguments[0] == "bench" else 1]), "").split()
        if jax.default_backend() == "cpu" and "--peers" in arguments:  # cuDNN needs a GPU
            arguments.remove("--peers")
        if arguments[0] == "serve":
            self._address = self._stack.enter_context(serving("-m", "specjax", *arguments))
            return
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:
            patch.setattr("sys.stdin", io.StringIO("Hi\n"))
            main(arguments)
        assert exit.value.code == 0, words

    def _replaced(self, text):
        for old, new in REPLACED.items():
            text = text.replace(old, new)
        if "127.0.0.1:8000" in text:  # whatever listens there is not ours
            if self._address is None:
                self.command(["specjax", "serve", MODELS[0], "--drafter", "ngram"])
            text = text.replace("127.0.0.1:8000", self._address)
        return text


def examples(page):
    for block in blocks(page):
        found = {"python": [block.text], "sh": commands(block.text)}.get(block.language, ())
        for example in found:
            text = example if isinstance(example, str) else " ".join(example)
            if not any(words in text for words in NOT_RUN):
                yield example


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem not in PAGES_NOT_RUN and any(examples(p))], ids=page_id)
def test_a_page_runs(page):
    if "specjax train Hugging" in page.read_text():  # it fails unless the drafter learns
        save_model(learnable_model(max_positions=2048), Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    with contextlib.ExitStack() as stack:
        reader = Reader(stack)
        for example in examples(page):
            reader.python(example) if isinstance(example, str) else reader.command(example)


@pytest.mark.parametrize("program", PROGRAMS, ids=page_id)
def test_a_program_runs(program):
    runpy.run_path(str(program), run_name="__main__")
