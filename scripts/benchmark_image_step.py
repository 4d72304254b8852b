"""Time a plain step at batch 1 after an image, and after as many tokens of text with no encoder loaded.

    python scripts/benchmark_image_step.py
    python scripts/benchmark_image_step.py --layers 2 --hidden-size 256 --pixels 256 --dtype float32

The model has Qwen3-VL-8B's shape and random weights, which take 18 GB in TMPDIR, and twice that on the device. The two
engines take turns. It prints one line of JSON, with the least time of the runs.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from specjax import LLM, SamplingParams
from specjax.bench.workloads.checkpoints import write_random_model
from specjax.checkpoint.tensor import float_dtype
from specjax.model.presets import all_presets

PRESET = "qwen3-vl-8b"
PROCESSOR = {
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
}
TEXT = list(range(100, 132))


def settings_of(options: argparse.Namespace) -> dict[str, Any]:
    settings = dict(all_presets()[PRESET])
    text = settings["text_config"] = dict(settings["text_config"])
    if options.layers:
        text["num_hidden_layers"] = options.layers
        settings["vision_config"] = {"depth": options.layers, "deepstack_visual_indexes": [0]}
    if options.hidden_size:
        text |= {"hidden_size": options.hidden_size, "intermediate_size": 3 * options.hidden_size}
    return settings


def seconds(llm: LLM, prompt: Any, tokens: int) -> float:
    began = time.perf_counter()
    llm.generate([prompt], SamplingParams(temperature=0, max_tokens=tokens))
    return time.perf_counter() - began


def measure(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    """After the first run the prompts are cached, and what is left of their prefill is subtracted."""
    context = (options.pixels // 32 + 1) ** 2 + 4 * len(TEXT) + options.tokens
    sizes: dict[str, Any] = {"max_num_seqs": 1, "max_model_len": context, "kv_cache_tokens": 2 * context}
    sighted = LLM(folder, dtype=options.dtype, **sizes)
    image = np.random.default_rng(0).integers(256, size=(options.pixels, options.pixels, 3), dtype=np.uint8)
    ids = [*TEXT, all_presets()[PRESET]["image_token_id"], *TEXT]
    with_image = {"prompt_token_ids": ids, "multi_modal_data": {"image": image}}
    [first] = sighted.generate([with_image], SamplingParams(max_tokens=1))
    blind = LLM(folder, dtype=options.dtype, limit_mm_per_prompt={"image": 0}, **sizes)
    cases = {"image": (sighted, with_image), "text": (blind, [max(token, 0) for token in first.prompt_token_ids])}

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for _ in range(options.runs + 1):  # the first compiles
        for name, case in cases.items():
            times[name].append((seconds(*case, 1), seconds(*case, 1 + options.tokens)))
    step_ms = {name: 1000 * np.diff(np.min(each[1:], axis=0)).item() / options.tokens for name, each in times.items()}
    return {
        "prompt_tokens": len(first.prompt_token_ids),
        "backend": sighted.backend,
        **{f"step_ms_after_{name}": round(value, 4) for name, value in step_ms.items()},
        "ratio": round(step_ms["image"] / step_ms["text"], 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--pixels", type=int, default=1024, help="the side of the square image")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--layers", type=int, help="of the encoder and of the language model, for a smaller shape")
    parser.add_argument("--hidden-size", type=int, help="of the language model, for a smaller shape")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        write_random_model(settings_of(options), float_dtype(options.dtype), folder, PROCESSOR)
        print(json.dumps({"model": PRESET} | vars(options) | measure(folder, options)))


if __name__ == "__main__":
    main()
