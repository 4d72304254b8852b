"""Time an encoder-decoder model at batch 1, greedily, with and without a drafter. It prints a line of JSON for each.

    python scripts/benchmark_encoder_decoder.py openai/whisper-small --drafter openai/whisper-tiny
    python scripts/benchmark_encoder_decoder.py google/flan-t5-base --drafter google/flan-t5-small --transformers
    python scripts/benchmark_encoder_decoder.py whisper-large-v3 --dtype bfloat16

A time is for a whole request, with its encoder, and is the least of the runs. `whisper-large-v3` is that shape with
random weights, which --layers cuts down. With --transformers it needs torch and not specjax, and on a GPU it compiles.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soundfile

INPUTS = Path(__file__).parents[1] / "tests/golden/real_media"
RANDOM = "whisper-large-v3"
SHAPE: dict[str, Any] = {
    "model_type": "whisper",
    "vocab_size": 51_866,
    "d_model": 1280,
    "num_mel_bins": 128,
    **{f"{stack}_attention_heads": 20 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 5120 for stack in ("encoder", "decoder")},
}
OPENING = [50258, 50259, 50359, 50363]  # English, transcribed, without timestamps
TOKENS = 128

Run = Callable[[int], tuple[int, float | None]]  # from the most tokens, to those made and the tokens a round


def shape(options: argparse.Namespace) -> dict[str, Any]:
    return SHAPE | {f"{stack}_layers": options.layers or 32 for stack in ("encoder", "decoder")}


def text() -> str:
    return "translate English to German: " + ". ".join((INPUTS / "speech.txt").read_text().split(". ")[:3]) + "."


def samples() -> Any:
    return soundfile.read(INPUTS / "speech.ogg", frames=30 * 16_000, dtype="float32")[0]


def with_specjax(options: argparse.Namespace, drafter: str | None) -> Run:
    from specjax import LLM, DrafterConfig, SamplingParams, random_model
    from specjax.model.loading.config import config_from_json

    is_random = options.model == RANDOM
    model = random_model(config_from_json(shape(options)), options.dtype) if is_random else options.model
    settings = {"dtype": options.dtype, "max_num_seqs": 1, "adaptive": False, "enable_prefix_caching": False}
    llm = LLM(model, DrafterConfig.parse(drafter) if drafter else None, **settings)
    prompt: Any = text()
    if "audio" in llm.media_limits:
        prompt = {"prompt_token_ids": OPENING, "multi_modal_data": {"audio": (samples(), 16_000)}}

    def run(most: int) -> tuple[int, float | None]:
        [result] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=most, ignore_eos=is_random))
        return len(result.token_ids), result.stats.tokens_per_round

    return run


def with_transformers(options: argparse.Namespace, drafter: str | None) -> Run:
    import torch
    import transformers

    hears = "whisper" in options.model
    is_random = options.model == RANDOM
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = getattr(torch, options.dtype)
    auto = transformers.AutoModelForSpeechSeq2Seq if hears else transformers.AutoModelForSeq2SeqLM
    model = (
        auto.from_config(transformers.AutoConfig.for_model(**shape(options)))
        if is_random
        else auto.from_pretrained(options.model)
    )
    model = model.to(device, dtype).eval()
    settings: dict[str, Any] = {"do_sample": False}
    if drafter:
        settings["assistant_model"] = auto.from_pretrained(drafter.partition(",")[0]).to(device, dtype)
    elif device == "cuda":
        settings["cache_implementation"] = "static"  # with which `generate` compiles its steps
    prepare = (
        transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
        if hears
        else transformers.AutoTokenizer.from_pretrained(options.model)
    )
    given = samples() if hears else text()
    opening = torch.tensor([OPENING if hears else [model.config.decoder_start_token_id]], device=device)

    def run(most: int) -> tuple[int, float | None]:
        inputs = prepare(given, return_tensors="pt", **({"sampling_rate": 16_000} if hears else {})).to(device)
        source = inputs["input_features"].to(dtype) if hears else inputs["input_ids"]
        lengths = {"max_new_tokens": most, "min_new_tokens": most if is_random else 0}
        # Whisper's own `generate` only adds the loop over windows to this.
        ids = transformers.GenerationMixin.generate(model, source, decoder_input_ids=opening, **lengths, **settings)
        return len(ids[0].tolist()) - opening.shape[1], None

    return run


def measure(run: Run, most: int, runs: int) -> dict[str, Any]:
    times = []
    for _ in range(runs + 1):  # the first compiles
        began = time.perf_counter(), time.process_time()
        tokens, per_round = run(most)
        times.append((time.perf_counter() - began[0], time.process_time() - began[1]))
    seconds, cpu_seconds = (round(min(each), 4) for each in zip(*times[1:], strict=True))
    return {"tokens": tokens, "tokens_per_round": per_round, "seconds": seconds, "cpu_seconds": cpu_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--drafter", action="append", default=[])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--layers", type=int, help=f"of each stack of {RANDOM}, in place of 32")
    parser.add_argument("--transformers", action="store_true")
    options = parser.parse_args()
    if options.layers and options.model != RANDOM:
        parser.error(f"--layers is for {RANDOM}")
    for drafter in (None, *options.drafter):
        run = (with_transformers if options.transformers else with_specjax)(options, drafter)
        figures = measure(run, TOKENS, options.runs)
        first = measure(run, 1, options.runs)
        figures |= {"first_token_seconds": first["seconds"], "first_token_cpu_seconds": first["cpu_seconds"]}
        figures["decoded_per_second"] = round((figures["tokens"] - 1) / (figures["seconds"] - first["seconds"]), 1)
        engine = "transformers" if options.transformers else "specjax"
        print(json.dumps({"engine": engine, "model": options.model, "drafter": drafter} | figures), flush=True)
        del run


if __name__ == "__main__":
    main()
