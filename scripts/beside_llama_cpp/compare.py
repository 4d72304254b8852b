"""specjax beside llama.cpp on this CPU, with the same weights and threads. It prints a Markdown table.

    pip install llama-cpp-python gguf
    python scripts/beside_llama_cpp/compare.py speed HuggingFaceTB/SmolLM2-360M-Instruct
    python scripts/beside_llama_cpp/compare.py perplexity HuggingFaceTB/SmolLM2-360M-Instruct news.txt
    python scripts/beside_llama_cpp/compare.py prompts HuggingFaceTB/SmolLM2-1.7B-Instruct question.jsonl \\
        --drafter suffix --peer-drafter HuggingFaceTB/SmolLM2-135M-Instruct

The two take turns in one process, so that a busy machine slows both alike.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from gguf_file import gguf_file
from peer import DRAFT_SETTINGS, Drafter, Peer, prompt_lookup

from specjax import LLM, DrafterConfig, SamplingParams, load_model
from specjax.bench.workloads.models import tokenizer_of
from specjax.cli.common import keep_compiled_programs
from specjax.cli.failures import reported
from specjax.decode.scoring import token_logprobs
from specjax.kernels.cache_files import user_cache_folder
from specjax.kernels.native.library import native_library
from specjax.text.end_of_turn import end_of_turn_ids
from specjax.text.prompt_files import read_prompts

FORMS = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}
LENGTH = 2048
STEPS = 64
PASSAGE = 512
ENGINE: dict[str, Any] = {"max_model_len": LENGTH, "max_num_seqs": 1, "enable_prefix_caching": False}

type Generate = Callable[[list[int]], list[int]]


def peer(model: str, form: str, options: argparse.Namespace) -> contextlib.closing[Peer]:
    return contextlib.closing(Peer(gguf_file(model, form, options.files), native_library().threads, LENGTH))


def greedy(llm: LLM, prompt: list[int], most: int, *, ignore_eos: bool = True) -> list[int]:
    [result] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=most, ignore_eos=ignore_eos))
    return list(result.token_ids)


def seconds(run: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - began


def speed(options: argparse.Namespace) -> Iterator[list[str]]:
    """Medians. A step is the time of 65 tokens less that of one, after a prompt of 32."""
    yield ["Weights", "Work", "specjax, tokens/s", "llama.cpp, tokens/s", "Ratio"]
    short, long = list(range(100, 132)), list(range(100, 100 + PASSAGE))
    for scheme, form in FORMS.items():
        llm = LLM(options.model, quantization=scheme, **ENGINE)
        rates = collections.defaultdict(list)
        with peer(options.model, form, options) as theirs:
            sides: list[Callable[..., object]] = [functools.partial(greedy, llm), theirs.generate]
            for _ in range(1 + options.repeats):
                for side, run in enumerate(sides):
                    rates["Decoding", side].append(STEPS / (seconds(run, short, 1 + STEPS) - seconds(run, short, 1)))
                    rates[f"Prefill of {PASSAGE}", side].append(PASSAGE / seconds(run, long, 1))
        for work in dict.fromkeys(work for work, _ in rates):
            ours, other = (statistics.median(rates[work, side][1:]) for side in range(2))
            yield [f"{scheme or 'As stored'}, {form}", work, f"{ours:.1f}", f"{other:.1f}", f"{ours / other:.2f}"]


def perplexity(options: argparse.Namespace) -> Iterator[list[str]]:
    """Over passages of 512 tokens. ± is one standard error of the change, over tokens."""
    ids = encoder(options.model).encode(options.text.read_text("utf-8"))
    if len(ids) < options.passages * (PASSAGE + 1):
        raise SystemExit(f"{options.text} has {len(ids)} tokens, too few for {options.passages} passages")
    passages = np.reshape(ids[: options.passages * (PASSAGE + 1)], (options.passages, -1))

    def our_losses(dtype: str | None, scheme: str | None) -> np.ndarray:
        model = load_model(options.model, dtype, quantization=scheme)
        return -np.concatenate([token_logprobs(model, passage[None])[0] for passage in passages])

    def their_losses(theirs: Peer, passage: np.ndarray) -> np.ndarray:
        logits = theirs.logits(passage[:-1].tolist(), PASSAGE)
        logits = logits - logits.max(axis=1, keepdims=True)
        return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(PASSAGE), passage[1:]]

    def figures(losses: np.ndarray) -> str:
        extra = losses - exact
        return f"{np.exp(losses.mean()):.3f}, {np.expm1(extra.mean()):+.2%} ± {extra.std() / np.sqrt(extra.size):.2%}"

    exact = our_losses("float32", None)
    yield ["Weights", "specjax", "llama.cpp"]
    yield ["float32", f"{np.exp(exact.mean()):.3f}", ""]
    for scheme, form in FORMS.items():
        with peer(options.model, form, options) as theirs:
            other = np.concatenate([their_losses(theirs, passage) for passage in passages])
        yield [f"{scheme or 'As stored'}, {form}", figures(our_losses(None, scheme)), figures(other)]


def prompts(options: argparse.Namespace) -> Iterator[list[str]]:
    """Greedy answers to first turns, in int8 and Q8_0. A time is a whole request's, with its prefill."""
    tokenizer = encoder(options.model)
    questions = collections.defaultdict(list)
    for question in read_prompts(options.questions):
        questions[question.category].append(tokenizer.encode_chat([{"role": "user", "content": question.turns[0]}]))
    most = options.max_tokens
    chosen = [ids for each in questions.values() for ids in each[:: options.every] if len(ids) + most <= LENGTH]
    model = load_model(options.model, quantization="int8")
    stops = end_of_turn_ids(model.config, tokenizer)

    ways: dict[tuple[str, str], Generate] = {}
    for name in ["none", *options.drafter]:
        llm = LLM(model, None if name == "none" else DrafterConfig.parse(name), tokenizer=options.model, **ENGINE)
        llm.warm_up([1])
        ways["specjax", name] = functools.partial(greedy, llm, most=most, ignore_eos=False)
    with contextlib.ExitStack() as stack:
        theirs = stack.enter_context(peer(options.model, "Q8_0", options))
        drafters: dict[str, Drafter | None] = {"none": None, "prompt lookup of 2": prompt_lookup(2)}
        for name, (depth, least) in itertools.product(options.peer_drafter, DRAFT_SETTINGS):
            small = stack.enter_context(peer(name, "Q8_0", options))
            drafters[f"{name}, up to {depth} from {least}"] = functools.partial(small.draft, depth, least)
        for name, drafter in drafters.items():
            ways["llama.cpp", name] = functools.partial(theirs.generate, most=most, stops=stops, drafter=drafter)
        theirs.generate(chosen[0][:8], 2)

        answers = collections.defaultdict(list)
        times = collections.defaultdict[tuple[str, str], float](float)
        for ids in chosen:
            for way, generate in ways.items():
                began = time.perf_counter()
                answers[way].append(generate(ids))
                times[way] += time.perf_counter() - began

    yield ["Engine", "Drafter", "Tokens", "Tokens/s", f"Answers of {len(chosen)} that equal its plain ones"]
    for (engine, name), found in answers.items():
        tokens = sum(map(len, found))
        same = sum(answer == plain for answer, plain in zip(found, answers[engine, "none"], strict=True))
        yield [engine, name, str(tokens), f"{tokens / times[engine, name]:.1f}", str(same)]


def encoder(model: str) -> Any:
    if (tokenizer := tokenizer_of(model)) is None:
        raise SystemExit(f"{model} has no tokenizer")
    return tokenizer


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def command(table: Callable[[argparse.Namespace], Iterator[list[str]]]) -> argparse.ArgumentParser:
        own = commands.add_parser(table.__name__, help=table.__doc__)
        own.set_defaults(table=table)
        own.add_argument("model")
        own.add_argument("--files", type=Path, default=user_cache_folder() / "gguf", help="keeps the GGUF files")
        return own

    command(speed).add_argument("--repeats", type=int, default=5)
    scoring = command(perplexity)
    scoring.add_argument("text", type=Path, help="a UTF-8 text file, which is read from its start")
    scoring.add_argument("--passages", type=int, default=8)
    answering = command(prompts)
    answering.add_argument("questions", type=Path, help="as for `specjax bench prompts`")
    answering.add_argument("--drafter", action="append", default=[], help="for specjax")
    answering.add_argument("--peer-drafter", action="append", default=[], help="a draft model for llama.cpp")
    answering.add_argument("--every", type=int, default=40, help="takes each category's first, and then every so many")
    answering.add_argument("--max-tokens", type=int, default=128)
    return parser.parse_args()


@llama_cpp.llama_log_callback
def discard_log(level: int, text: bytes, data: object) -> None:
    pass


def main() -> None:
    options = parse()
    keep_compiled_programs()
    library = native_library()
    if library.objection:
        raise SystemExit(f"The native back end cannot run: {library.objection}")
    llama_cpp.llama_log_set(discard_log, None)
    llama_cpp.llama_backend_init()
    print(f"{library.threads} threads. specjax with {library.instructions}.")
    print(f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}\n")
    for number, row in enumerate(options.table(options)):
        print(f"| {' | '.join(row)} |" + ("" if number else "\n|" + "---|" * len(row)), flush=True)


if __name__ == "__main__":
    with reported():
        main()
