"""`specjax bench`."""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.bench.results.report import Report
from specjax.bench.results.text import render
from specjax.bench.settings import KernelSettings, LoadSettings, PromptsSettings, RoundsSettings, StartupSettings
from specjax.cli import common
from specjax.cli.failures import interruptible
from specjax.errors import ConfigError
from specjax.terminal import show

bench = typer.Typer(help="Measure speed on this machine. Lists are written as 1,8,64.", no_args_is_help=True)

Model = Annotated[str, typer.Argument(help="A checkpoint, or a preset such as llama-3.1-8b for random weights.")]
Out = Annotated[Path | None, typer.Option(callback=common.at_home, help="A folder for JSON, CSV and plots.")]
Batches = Annotated[str, typer.Option("--batch", help="A list of batch sizes.")]
Contexts = Annotated[str, typer.Option("--context", help="A list of context lengths, in which 8k is 8192.")]
Backends = Annotated[str, typer.Option("--backend", help="A list of mosaic, mosaic-sm80, native, xla and auto.")]
Drafters = Annotated[
    list[str] | None,
    typer.Option(
        "--drafter",
        help="SOURCE,setting=value,... Repeat it to compare several. "
        "eagle1, eagle2, eagle3, peagle, medusa, dflash, dflash2, dspark and presets have random weights.",
    ),
]
TreeSizes = Annotated[str | None, typer.Option("--tree-size", help="A list of tree sizes, tried with every drafter.")]
Accept = Annotated[float | None, typer.Option(help="Simulate acceptance: force this many tokens a round.")]
Temperatures = Annotated[str, typer.Option("--temperature", help="A list of temperatures; 0 is greedy.")]
TopP = Annotated[float, typer.Option(help="Sample from this much of the probability.")]
Peers = Annotated[bool, typer.Option("--peers", help="Time transformers too, at its best. It needs torch.")]
PeerPython = Annotated[
    Path | None, typer.Option(callback=common.at_home, help="The Python that has torch.", show_default="this one")
]


@bench.command()
def rounds(
    model: Model,
    revision: common.Revision = None,
    drafters: Drafters = None,
    tree_sizes: TreeSizes = None,
    batches: Batches = "1",
    contexts: Contexts = "1k",
    text: Annotated[list[Path] | None, typer.Option(help="A long text, in place of random ids. Repeatable.")] = None,
    accept: Accept = None,
    temperatures: Temperatures = "0",
    top_p: TopP = 1.0,
    dtype: common.Dtype = "auto",
    quantization: common.Quantization = None,
    kv_cache_dtype: common.KvCacheDtype = "auto",
    gpu_weights_percent: common.GpuWeightsPercent = 1,
    backends: Backends = "auto",
    controls: Annotated[
        bool, typer.Option("--controls", help="Time each row with penalties, logprobs and a grammar too.")
    ] = False,
    grammar: Annotated[bool, typer.Option("--grammar", help="Time each row with a grammar alone too.")] = False,
    first_token: Annotated[bool, typer.Option(help="Time the first token too, which compiles more.")] = True,
    profile: Annotated[
        Path | None, typer.Option(callback=common.at_home, help="A folder for traces. Adds a table of kernels.")
    ] = None,
    max_loras: Annotated[int, typer.Option(min=0, help="Time each row with this many LoRA slots too.")] = 0,
    max_lora_rank: Annotated[int, typer.Option(min=1, help="The rank of their adapters.")] = 16,
    peers: Peers = False,
    gpt_fast: Annotated[
        Path | None, typer.Option(callback=common.at_home, help="Your checkout of gpt-fast, to time that too.")
    ] = None,
    peer_python: PeerPython = None,
    out: Out = None,
) -> None:
    """Time rounds of the device loop beside plain decoding. Recommend a tree."""
    settings = RoundsSettings(
        model=model,
        drafters={each: common.drafter_config(each) for each in drafters or ()},
        tree_sizes=_counts("--tree-size", tree_sizes),
        batches=_counts("--batch", batches),
        contexts=_counts("--context", contexts),
        texts=text or (),
        accept=accept,
        temperatures=_list("--temperature", temperatures, float, "numbers"),
        top_p=top_p,
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        backends=_list("--backend", backends, str.strip, "names"),
        gpu_weights_percent=gpu_weights_percent,
        controls=controls,
        grammar=grammar,
        first_token=first_token,
        profile=profile,
        max_loras=max_loras,
        max_lora_rank=max_lora_rank,
        peers=peers,
        gpt_fast=gpt_fast,
        peer_python=peer_python,
    )
    from specjax.bench.rounds import run_rounds_benchmark  # imports JAX, which bad arguments should not wait for

    _run(run_rounds_benchmark, settings, revision, out)


@bench.command()
def kernel(
    model: Annotated[str, typer.Argument(help="The preset or checkpoint whose heads to take.")] = "llama-3.1-8b",
    revision: common.Revision = None,
    batches: Batches = "1,32",
    contexts: Contexts = "1k,8k",
    nodes: Annotated[str, typer.Option(help="A list of the queries in each row.")] = "1,32",
    dtype: common.Dtype = "auto",
    kv_cache_dtype: common.KvCacheDtype = "auto",
    backends: Backends = "auto",
    peers: Annotated[bool, typer.Option("--peers", help="Time cuDNN's attention too.")] = False,
    out: Out = None,
) -> None:
    """Time the paged attention alone, against the memory bandwidth."""
    settings = KernelSettings(
        model=model,
        batches=_counts("--batch", batches),
        contexts=_counts("--context", contexts),
        nodes=sorted(_counts("--nodes", nodes)),
        dtype=dtype,
        kv_cache_dtype=kv_cache_dtype,
        backends=_list("--backend", backends, str.strip, "names"),
        peers=peers,
    )
    from specjax.bench.kernel import run_kernel_benchmark

    _run(run_kernel_benchmark, settings, revision, out)


@bench.command()
def prompts(
    model: Model,
    revision: common.Revision = None,
    file: Annotated[
        Path | None, typer.Option("--prompts", help="Questions, as in Spec-Bench.", show_default="random ids")
    ] = None,
    drafters: Drafters = None,
    tree_sizes: TreeSizes = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most questions from each category.")] = None,
    context: Annotated[
        int | None, typer.Option(min=1, help="The length of random prompts.", show_default="1024")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most new tokens in each turn.")] = 256,
    temperatures: Temperatures = "0",
    top_p: TopP = 1.0,
    seeds: Annotated[str, typer.Option("--seed", help="A list of seeds.")] = "0",
    acceptance: Annotated[
        str | None, typer.Option(help="The rule, as in specjax generate.", show_default="shared-noise")
    ] = None,
    accept: Accept = None,
    adaptive: Annotated[bool, typer.Option(help="Let the engine draft less while that is faster.")] = False,
    dtype: common.Dtype = "auto",
    quantization: common.Quantization = None,
    kv_cache_dtype: common.KvCacheDtype = "auto",
    backend: common.Backend = "auto",
    peers: Peers = False,
    peer_python: PeerPython = None,
    out: Out = None,
) -> None:
    """Answer questions with each drafter and with none. The same command resumes a run from its --out."""
    settings = PromptsSettings(
        model=model,
        prompts=file,
        drafters={each: common.drafter_config(each) for each in drafters or ()},
        tree_sizes=_counts("--tree-size", tree_sizes),
        limit=limit,
        context=context,
        raw=raw,
        max_tokens=max_tokens,
        temperatures=_list("--temperature", temperatures, float, "numbers"),
        top_p=top_p,
        seeds=_list("--seed", seeds, int, "integers"),
        acceptance=acceptance,
        accept=accept,
        adaptive=adaptive,
        dtype=dtype,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        backend=backend,
        peers=peers,
        peer_python=peer_python,
    )
    from specjax.bench.prompts import run_prompts_benchmark

    _run(run_prompts_benchmark, settings, revision, out)


@bench.command()
def serve(
    url: Annotated[str, typer.Argument(help="A server of yours with OpenAI's API, such as http://127.0.0.1:8000.")],
    concurrencies: Annotated[str | None, typer.Option("--concurrency", help="A list of numbers of clients.")] = None,
    rates: Annotated[str | None, typer.Option("--rate", help="A list of requests a second, at random times.")] = None,
    requests: Annotated[
        int | None, typer.Option(help="Requests for each row.", show_default="4 for each client, or 30 seconds' worth")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--prompts", help="A file of prompts.", show_default="random ids")
    ] = None,
    context: Annotated[str | None, typer.Option(help="The length of random prompts.", show_default="1k")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Send the prompts as completions, not as chats.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most new tokens. Random prompts get exactly as many.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(help="For the prompts, their times and their sampling.")] = 0,
    reuse_prefixes: Annotated[bool, typer.Option(help="Let requests hit the server's prefix cache.")] = False,
    model: Annotated[str | None, typer.Option(help="Its name in the API.", show_default="the server's first")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="SPECJAX_API_KEY", help="The server's key.")] = None,
    out: Annotated[Path | None, typer.Option(callback=common.at_home, help="A folder for JSON and CSV.")] = None,
) -> None:
    """Load a running server. Report its throughput and its first-token and per-token times."""
    settings = LoadSettings(
        url=url,
        model=model,
        concurrencies=_counts("--concurrency", concurrencies),
        rates=_list("--rate", rates, float, "numbers"),
        requests=requests,
        prompts=file,
        raw=raw,
        context=None if context is None else _length(context),
        max_tokens=max_tokens,
        temperature=temperature,
        seed=seed,
        reuse_prefixes=reuse_prefixes,
    )
    from specjax.bench.load import run_load_benchmark

    _exit_if_failed(_measure(lambda folder: run_load_benchmark(settings, api_key, folder), out))


@bench.command()
def startup(
    model: Model,
    drafter: Annotated[str, typer.Option(help="As in specjax generate, or eagle3 for random weights.")] = "auto",
    dtype: common.Dtype = "auto",
    quantization: common.Quantization = None,
    commands: Annotated[str, typer.Option("--command", help="A list of the commands to start.")] = "generate,serve",
    concurrencies: Annotated[
        str | None, typer.Option("--concurrency", help="Then load the server: a list of numbers of clients.")
    ] = None,
    context: Annotated[str, typer.Option(help="The length of the clients' prompts.")] = "1k",
    max_tokens: Annotated[int, typer.Option(help="The length of their answers.")] = 256,
    out: Annotated[Path | None, typer.Option(callback=common.at_home, help="A folder for JSON, CSV and logs.")] = None,
) -> None:
    """Time a first and a second start of generate and serve."""
    settings = StartupSettings(
        model=model,
        drafter=drafter,
        dtype=dtype,
        quantization=quantization,
        commands=_list("--command", commands, str.strip, "names"),
        concurrencies=_counts("--concurrency", concurrencies),
        context=_length(context),
        max_tokens=max_tokens,
    )
    from specjax.bench.startup import run_startup_benchmark

    _exit_if_failed(_measure(lambda folder: run_startup_benchmark(settings, folder), out))


def _run(
    benchmark: Callable[[Any, Path | None], Report], settings: Any, revision: str | None, out: Path | None
) -> None:
    from specjax.bench.workloads.models import at_revision

    if revision is not None:
        settings = dataclasses.replace(settings, model=at_revision(settings.model, revision))
    common.keep_compiled_programs()
    report = _measure(lambda folder: benchmark(settings, folder), out)
    if out is not None:
        from specjax.bench.results.plots import draw

        draw(report, out)
    _exit_if_failed(report)


def _measure(benchmark: Callable[[Path], Report], out: Path | None) -> Report:
    """Rows are saved as they come. With no --out they go to a scratch folder, and are shown however the run ends."""
    if out is not None:
        with interruptible():
            report = benchmark(out)
        show(render(report))
        return report
    with contextlib.ExitStack() as ending:
        scratch = Path(ending.enter_context(tempfile.TemporaryDirectory()))
        ending.callback(_show_saved, scratch)
        with interruptible(ending.close):
            return benchmark(scratch)


def _show_saved(folder: Path) -> None:
    for path in folder.glob("*.json"):
        report = Report.load(path)
        if report.has_rows:
            show(render(report))


def _exit_if_failed(report: Report) -> None:
    if failed := sum("error" in row for rows in report.tables.values() for row in rows):
        sys.exit(f"error: {failed} of the rows failed")


def _list[T](option: str, text: str | None, parse: Callable[[str], T], expected: str) -> list[T]:
    try:
        return [] if text is None else list(dict.fromkeys(map(parse, text.split(","))))
    except ValueError:
        raise ConfigError(f"{option} takes {expected} with commas between them, not {text!r}") from None


def _counts(option: str, text: str | None) -> list[int]:
    def count(word: str) -> int:
        value = int(word[:-1]) * 1024 if word.endswith(("k", "K")) else int(word)
        if value < 1:
            raise ValueError(word)
        return value

    return _list(option, text, count, "positive integers")


def _length(text: str) -> int:
    first, *others = _counts("--context", text)
    if others:
        raise ConfigError(f"--context takes one length here, not {text!r}")
    return first
