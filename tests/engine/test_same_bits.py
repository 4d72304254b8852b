"""The contract: in 16 bits, a token's logprobs depend only on the tokens before it. XLA's optimisations are on."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import specjax
from specjax import LLM, DrafterConfig, SamplingParams
from specjax.engine.scheduler.adaptive_controller import Choice
from specjax.engine.setup.kernel_plan import kernel_plan
from specjax.model.loading.config import config_from_json
from specjax.model.presets import all_presets
from specjax.model.registry import abstract_model
from tests.model.test_families import FOLDERS
from tests.parameters import named
from tests.tiny_loras import write_lora
from tests.tiny_models import blurred, randomised, tiny_model

ON_GPU = jax.default_backend() == "gpu"
SHAPE = {"vocab_size": 320, "hidden_size": 192, "intermediate_size": 320, "head_dim": 64, "qkv_bias": True}
if ON_GPU:
    SHAPE |= {"hidden_size": 1536, "intermediate_size": 2048, "num_heads": 16, "num_kv_heads": 8, "head_dim": 128}
LONGEST, NEW = (1300 if ON_GPU else 300), 40


@dataclasses.dataclass(frozen=True)
class Mix:
    drafter: str = "model,depth=4,top_k=3,tree_size=12"
    dtype: str = "bfloat16"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    sliding_window: tuple | None = None
    attention_sinks: int = 0
    max_loras: int = 0
    qk_norm: bool = False
    adaptive: bool = False
    family: str | None = None  # its golden checkpoint, in place of a Llama
    preset: str | None = None  # or random weights in this shape, cut down to `CUTS`


QUICK = {
    "a tree": Mix(qk_norm=True),
    "float16, int4, 8-bit pages, a window and LoRA": Mix(
        "suffix", "float16", "int4", "int8", (100, None), attention_sinks=3, max_loras=2
    ),
}
MORE = {
    "an int4 copy of an int8 target": Mix("self,quantization=int4,depth=3,top_k=2", quantization="int8", adaptive=True),
    "a chain, fp8 and short windows": Mix("model,depth=5", "bfloat16", "fp8", "fp8", (20, 70), max_loras=2),
    "every level of a lookup, and windows": Mix("suffix", sliding_window=(100, None), adaptive=True),
    "nvfp4 and LoRA": Mix("suffix", quantization="nvfp4", max_loras=2),
    "an int4 copy of an mxfp4 target": Mix("self,quantization=int4,depth=3,top_k=2", quantization="mxfp4"),
    "delta nets": Mix("suffix", family="qwen3_5_text", max_loras=2),
    "Mamba-2": Mix("suffix", "float16", family="mamba2"),
}
# The golden checkpoints' recurrent heads are too small for the Hopper kernels.
CUTS = {
    "qwen3.5-9b": {"num_hidden_layers": 4, "intermediate_size": 1024},
    "mamba-codestral-7b": {"num_hidden_layers": 2, "hidden_size": 2048, "num_heads": 64},
}
WIDE_HEADS = {
    "delta nets": Mix("suffix", preset="qwen3.5-9b"),
    "Mamba-2": Mix("suffix", "float16", preset="mamba-codestral-7b"),
}


@pytest.fixture(autouse=True)
def optimised():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def draw(random, text, lora, vocab_size):
    options = [
        {"temperature": 0},
        {"temperature": random.uniform(0.5, 1.5), "top_p": 0.9},
        {"top_k": 20, "min_p": 0.02},
        {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.07},
        {"allowed_token_ids": [1, 2, 3], "logit_bias": {2: 0.3}},
        {"no_repeat_ngram_size": 9, "bad_words": [[3, 3, 3]]},
        {"logprobs_mode": "processed_logprobs"},
        {"lora": lora},
    ]
    settings = {"seed": int(random.integers(2**31)), "max_tokens": NEW, "logprobs": 3}
    for option in options:
        settings |= option if random.random() < 0.35 else {}
    length = random.choice([1, 50, 127, 128, LONGEST - 60, LONGEST])
    return [*text[: length - 1], int(random.integers(vocab_size))], SamplingParams(**settings)


def model_of(mix):
    if mix.preset:
        settings = all_presets()[mix.preset] | {"vocab_size": SHAPE["vocab_size"]} | CUTS[mix.preset]
        return randomised(abstract_model(config_from_json(settings), "float32"))
    return specjax.load_model(FOLDERS[mix.family]) if mix.family else tiny_model(**SHAPE, qk_norm=mix.qk_norm)


def check(mix, backend, tmp_path):
    random = np.random.default_rng(0)
    model = model_of(mix).configured(max_positions=2 * LONGEST, eos_token_ids=())
    drafter = DrafterConfig.parse(mix.drafter)
    if drafter.source == "model":
        drafter = dataclasses.replace(drafter, source=blurred(model, 0.05))
    names = ("dtype", "quantization", "kv_cache_dtype", "sliding_window", "attention_sinks", "max_loras")
    options = {name: getattr(mix, name) for name in names} | {"backend": backend}
    context = LONGEST + NEW + 1
    alone = LLM(model, max_num_seqs=1, max_model_len=context, enable_prefix_caching=False, **options)
    sizes = {"max_num_seqs": 8, "max_model_len": context + 150, "kv_cache_tokens": context + 200}
    crowded = LLM(model, drafter, adaptive=mix.adaptive, **sizes, **options)
    crowded._runner.levels.bucket = lambda rows: 8  # one program in place of three
    if mix.adaptive:  # every level in turn, with a packed one on any device
        crowded._runner.levels.packed_nodes = lambda bucket, level: 2 if level > crowded._runner.levels.plain else None
        levels = itertools.cycle(crowded._runner.levels.choices(8))
        crowded._scheduler.bursts.prepare_all([8])
        crowded._scheduler.bursts._speculation.choose = lambda *_: Choice(next(levels), 3, stop_loss=(2, 1.5))
    if mix.max_loras:
        for seed, name in enumerate("ab"):
            write_lora(tmp_path / name, model, seed, scale=0.02)
        for llm, order in ((alone, "ab"), (crowded, "ba")):  # so the adapter is in another slot
            for name in order:
                llm.load_lora(name, tmp_path / name)

    text = random.integers(1, 4, LONGEST).tolist()
    drawn = [draw(random, text, "a" if mix.max_loras else None, model.config.vocab_size) for _ in range(16)]
    # These cannot all reach their ends in the pool, so some are preempted.
    drawn[:0] = [([seed], SamplingParams(seed=seed, max_tokens=context // 2 - 20, logprobs=0)) for seed in range(4)]
    expected = alone.generate(*zip(*drawn, strict=True))
    found = crowded.generate(*zip(*drawn, strict=True))
    differing = [index for index, (a, b) in enumerate(zip(found, expected, strict=True)) if a.logprobs != b.logprobs]
    assert differing == []
    metrics = crowded.metrics()
    assert metrics.preemptions and metrics.cached_tokens and metrics.accepted > 20

    for (prompt, params), result in zip(drawn, expected, strict=True):
        if params.logprobs_mode == "raw_logprobs":
            scoring = SamplingParams(max_tokens=1, prompt_logprobs=params.logprobs, lora=params.lora, cache_salt="cold")
            [scored] = crowded.generate([prompt + result.token_ids], scoring)
            assert scored.prompt_logprobs[len(prompt) :] == result.logprobs

    if not mix.max_loras:
        raw = [
            result
            for result, (_, params) in zip(expected, drawn, strict=True)
            if params.logprobs_mode == "raw_logprobs"
        ]
        tokens, _ = specjax.decode.pad_prompts([result.prompt_token_ids + result.token_ids for result in raw])
        scores = np.asarray(specjax.token_logprobs(alone._runner.speculator.target, tokens, backend=backend))
        for row, result in zip(scores, raw, strict=True):
            own = row[len(result.prompt_token_ids) - 1 :][: len(result.token_ids)]
            assert own.tolist() == [each.logprob for each in result.logprobs]


@pytest.mark.parametrize("mix", named(QUICK) + named(MORE, pytest.mark.slow))
def test_xla(mix, tmp_path):
    check(mix, "xla", tmp_path)


@pytest.mark.native
@pytest.mark.parametrize("mix", named(QUICK) + named(MORE, pytest.mark.slow))
def test_native(mix, tmp_path):
    check(mix, "native", tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "mix", named({name: mix for name, mix in (QUICK | MORE).items() if not mix.family} | WIDE_HEADS)
)
def test_mosaic(mix, tmp_path):
    check(mix, "mosaic", tmp_path)


@pytest.mark.gpu
def test_whisper_alone_takes_chains_and_has_the_bits_of_a_batch_of_trees():
    sizes = {"layers": 2, "attention_heads": 6, "ffn_dim": 1536}
    stacks = {f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in sizes.items()}
    model = randomised(abstract_model(config_from_json({"model_type": "whisper", "d_model": 384, **stacks}), "float32"))
    options = {"dtype": "bfloat16", "backend": "mosaic", "adaptive": False}
    alone = LLM(model, max_num_seqs=1, **options)
    assert kernel_plan(alone._runner.speculator.target)["a layer's matmuls as one kernel"].backend == "mosaic"
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 16_000)).astype(np.float32)
    prompts = [{"prompt_token_ids": [1, 2, 3], "multi_modal_data": {"audio": (each, 16_000)}} for each in noise]
    params = SamplingParams(seed=0, max_tokens=200, logprobs=2, allowed_token_ids=[1, 2, 3], ignore_eos=True)
    found = LLM(model, "suffix", max_num_seqs=2, **options).generate(prompts, params)
    assert all(result.stats.accepted for result in found)
    assert [result.logprobs for result in found] == [result.logprobs for result in alone.generate(prompts, params)]
