"""docs/reference/limits.md has the true numbers, and one more is refused before anything compiles."""

import re
import shutil

import numpy as np
import pytest

from specjax import LLM, BeamSearchParams, DrafterConfig, SamplingParams, SpecjaxError, load_drafter, load_model
from specjax.bench.settings import KernelSettings, RoundsSettings
from specjax.checkpoint.files import MAX_JSON_BYTES
from specjax.engine.params import limits
from specjax.grammar import compiler, worker
from specjax.grammar import limits as grammar_limits
from specjax.media import images, urls
from specjax.serve.chat.tools import read_tools
from specjax.serve.errors import ApiError
from specjax.serve.openai.protocol import ChatRequest
from specjax.serve.settings import ServerSettings
from specjax.text.parsers.tool_formats import FORMATS
from specjax.text.prompt_files import MAX_FILE_BYTES, read_prompts
from specjax.train.settings import Settings
from tests.docs.pages import ROOT
from tests.engine.checks import no_compiling
from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import byte_level

_UNITS = {"": 1, "MiB": 2**20, "GiB": 2**30}
_ROWS = re.findall(
    r"^\| (.+?) \| ([\d,]+) ?([MG]iB)? \|", (ROOT / "docs/reference/limits.md").read_text(), re.MULTILINE
)
STATED = {what.replace("`", ""): int(number.replace(",", "")) * _UNITS[unit] for what, number, unit in _ROWS}

MODEL = tiny_model(vocab_size=320, max_positions=192)


def params(**makers):
    return [lambda n, name=name, make=make: SamplingParams(**{name: make(n)}) for name, make in makers.items()]


def drafter(source, name, **others):
    return lambda n: load_drafter(DrafterConfig(source, **{name: n}, **others), MODEL)


def tools(count):
    listed = [{"type": "function", "function": {"name": f"tool{index}"}} for index in range(count)]
    read_tools(ChatRequest.read({"messages": [], "tools": listed, "tool_choice": "none"}), FORMATS["hermes"])


TRIED = {
    "max_num_seqs": [lambda n: LLM(MODEL, max_num_seqs=n)],
    "--batch in a benchmark, and --batch-size in training": [
        lambda n: KernelSettings(model="", batches=[1, n]),
        lambda n: RoundsSettings(model="", batches=[1, n]),
        lambda n: Settings(batch_size=n),
    ],
    "n": params(n=int),
    "logprobs, prompt_logprobs": params(logprobs=int, prompt_logprobs=int),
    "Ids in logit_bias": params(logit_bias=lambda n: dict.fromkeys(range(n), 1)),
    "no_repeat_ngram_size": params(no_repeat_ngram_size=int),
    "bad_words, of which a string counts twice": params(bad_words=lambda n: [[1]] * n),
    "stop, stop_token_ids and stop_token_sequences, each": params(
        stop=lambda n: ["a"] * n, stop_token_ids=range, stop_token_sequences=lambda n: [[1]] * n
    ),
    "Characters in a stop string": params(stop=lambda n: "a" * n),
    "Characters in reasoning_start or reasoning_end": params(reasoning_end=lambda n: "a" * n),
    "Characters in grammar_prefix": [lambda n: SamplingParams(regex="a*", grammar_prefix="a" * n)],
    "Tokens in a bad word or a stop sequence": params(
        bad_words=lambda n: [[1] * n], stop_token_sequences=lambda n: [[1] * n]
    ),
    "processor_args": params(processor_args=range),
    "beam_width": [lambda n: BeamSearchParams(beam_width=n)],
    "tree_size, with the root": [drafter(MODEL, "tree_size")],
    "depth": [drafter(source, "depth") for source in (MODEL, "ngram", "suffix")],
    "top_k": [drafter(MODEL, "top_k")],
    "max_match": [drafter(source, "max_match") for source in ("ngram", "suffix")],
    "budget": [drafter("self", "budget")],
    "--depth in training": [lambda n: Settings(depth=n)],
    "tools in a request": [tools],
    "Each number in limit_mm_per_prompt": [lambda n: LLM(MODEL, limit_mm_per_prompt={"image": n})],
}
# Reaching these would be dear. The tests of grammars and of the server do so with lower settings.
CONSTANTS = {
    "A file of prompts or data, a schema file, or stdin": MAX_FILE_BYTES,
    "A checkpoint's config or index, or a token map in JSON": MAX_JSON_BYTES,
    "Characters in a grammar of any kind": grammar_limits.MAX_CHARACTERS,
    "Steps to compile one": grammar_limits.MAX_STEPS,
    "States in its automaton": grammar_limits.MAX_STATES,
    "Cells in its automaton": grammar_limits.MAX_CELLS,
    "Frames of its stack": grammar_limits.MAX_NESTING,
    "Memory to compile one, on Linux": worker.MEMORY_BYTES,
    "Cached grammars": compiler.CACHE_ENTRIES,
    "Memory of cached grammars": compiler.CACHE_BYTES,
    "--max-body-bytes": ServerSettings.max_body_bytes,
    "--max-media-bytes, which adds to it if the model takes media": ServerSettings.max_media_bytes,
    "--max-audio-seconds, of a recording to transcribe": ServerSettings.max_audio_seconds,
    "Pixels in an image": images.MAX_PIXELS,
    "Inputs of each kind in a prompt, by default": limits.MEDIA_PER_PROMPT,
    "A file behind an http or file URL": urls.MAX_FETCHED_BYTES,
    "Seconds to fetch one": urls.FETCH_SECONDS,
    "--max-queue: requests, running or waiting": ServerSettings.max_queue,
    "--max-n: n times the prompts": ServerSettings.max_n,
    "--client-timeout, in seconds": ServerSettings.client_timeout,
    "--drain-timeout, in seconds": ServerSettings.drain_timeout,
}


def test_the_page_has_the_constants_and_no_number_that_is_not_checked():
    assert {what: most for what, most in STATED.items() if what not in TRIED} == CONSTANTS


@pytest.mark.parametrize("what", TRIED)
def test_a_limit_is_allowed_and_one_more_is_refused_by_number(what):
    most = STATED[what]
    for attempt in TRIED[what]:
        with no_compiling():
            attempt(most)
            with pytest.raises((SpecjaxError, ApiError), match=rf"\b{most}\b"):
                attempt(most + 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 193}, "only 192 positions"),
        ({"kv_cache_tokens": 10**15}, "GB is free"),
        ({"max_model_len": 192, "kv_cache_tokens": 64}, "room for a context of"),
        ({"max_loras": 10**9}, "max_loras=1000000000 .* GB is free"),
        ({"max_loras": 1, "max_lora_rank": 10**9}, "max_lora_rank=1000000000 .* GB is free"),
        ({"max_prompt_vectors": 10**12}, "max_prompt_vectors.* GB is free"),
        ({"sliding_window": 2**31}, r"2\*\*31"),
        ({"sliding_window": 64, "attention_sinks": 2**31}, r"2\*\*31"),
        ({"tensor_parallel_size": 10**9}, "JAX sees"),
        ({"drafter": DrafterConfig("suffix", tree_size=10**9)}, "tree size"),
        ({"drafter": DrafterConfig(MODEL, choices=[[0] * 10**6])}, "length of a choice"),
    ],
)
def test_an_engine_that_is_too_large_is_refused(options, cause):
    with no_compiling(), pytest.raises(SpecjaxError, match=cause):
        LLM(MODEL, **options)


def test_a_request_that_is_too_large_is_refused_and_none_of_its_call_runs():
    with no_compiling():
        llm = LLM(MODEL, tokenizer=byte_level())
        for prompt, fields, cause in [
            ([1] * 193, {}, "193 tokens, and the context holds 192"),
            ("word " * 100, {}, "the context holds 192"),
            ("word " * 10**6, {}, "5000000 characters, and the context holds 192"),
            ("a", {"bad_words": ["word " * 10**6]}, "A bad word must be"),
            (np.zeros((1, 32), np.float32), {}, "max_prompt_vectors is 0"),
            ("a", {"regex": "a" * (grammar_limits.MAX_CHARACTERS + 1)}, "500,000 characters"),
            ("a", {"bad_words": [chr(256 + index) for index in range(129)]}, "258 forms"),
        ]:
            with pytest.raises(SpecjaxError, match=f"Prompt 2: .*{cause}"):
                llm.generate(["a", prompt], [SamplingParams(), SamplingParams(**fields)])
        with pytest.raises(SpecjaxError, match=r"50000\d\d characters"):
            llm.chat([{"role": "user", "content": "word " * 10**6}])
    assert llm.metrics().prompt_tokens == 0


@pytest.mark.parametrize(
    ("name", "most", "read"),
    [("prompts.txt", MAX_FILE_BYTES, read_prompts), ("config.json", MAX_JSON_BYTES, lambda f: load_model(f.parent))],
)
def test_a_file_that_is_too_large_is_refused(name, most, read, tmp_path):
    shutil.copy(ROOT / "tests/golden/llama/plain/model.safetensors", tmp_path)
    with (tmp_path / name).open("wb") as file:
        file.truncate(most + 1)  # a hole, which takes no room
    with no_compiling(), pytest.raises(SpecjaxError, match=f"{most >> 20} MiB"):
        read(tmp_path / name)
