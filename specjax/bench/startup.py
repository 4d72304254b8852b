"""How long `specjax generate` and `specjax serve` take to start: with no compiled programs, and the second time."""

import asyncio
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp

from specjax.bench.load import run_load_benchmark
from specjax.bench.measure.command import Command
from specjax.bench.measure.machine import describe_machine
from specjax.bench.measure.timing import noting_failure
from specjax.bench.results.report import Report, Row
from specjax.bench.settings import LoadSettings, StartupSettings
from specjax.bench.workloads.checkpoints import write_random_eagle3, write_random_model
from specjax.bench.workloads.models import config_of, dtype_of, is_preset, is_random
from specjax.errors import ConfigError, GenerationError
from specjax.model.loading.kinds import open_target
from specjax.model.presets import all_presets

_PROMPT = " ".join(f"w{index}" for index in range(1, 17))
_ANSWER_TOKENS = 16
_RANDOM_HEAD = "eagle3"
_NOT_INHERITED = ("SPECJAX_API_KEY", "SPECJAX_API_KEYS", "FORCE_COLOR", "TTY_COMPATIBLE")
_RANDOM_DRAFTS = "A random head's drafts are nearly always wrong, so under load the server pauses its speculation."


def run_startup_benchmark(settings: StartupSettings, out: Path | None) -> Report:
    source = settings.drafter.partition(",")[0]
    if is_random(source) and source != _RANDOM_HEAD:
        raise ConfigError(f"Of the drafters with random weights, this benchmark can write only {_RANDOM_HEAD}")
    report = Report("startup", settings.as_json())
    report.save(out)
    if source == _RANDOM_HEAD and settings.concurrencies:
        report.notes.append(_RANDOM_DRAFTS)
    with tempfile.TemporaryDirectory(prefix="specjax-") as scratch:
        # In another process, since this one must leave the device to the commands.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            report.machine, arguments = pool.submit(_prepare, settings, Path(scratch)).result()
        for name in settings.commands:
            environment = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
            environment["JAX_COMPILATION_CACHE_DIR"] = str(Path(scratch, f"programs-of-{name}"))
            for start in ("cold", "second"):
                _start({"command": name, "start": start}, arguments, environment, settings, report, out)
    return report


def _prepare(settings: StartupSettings, scratch: Path) -> tuple[dict[str, Any], list[str]]:
    """Write or fetch the weights. Returns the machine, and the arguments that both commands take."""
    dtype = dtype_of(settings.model, settings.dtype)
    arguments = [settings.model, f"--dtype={settings.dtype}"]
    if is_preset(settings.model):
        arguments[0] = str(scratch / "model")
        write_random_model(all_presets()[settings.model.lower()], dtype, scratch / "model")
    else:
        open_target(settings.model)
    if settings.quantization is not None:
        arguments.append(f"--quantization={settings.quantization}")
    source, comma, rest = settings.drafter.partition(",")
    if source == _RANDOM_HEAD:
        source = str(scratch / "head")
        write_random_eagle3(config_of(settings.model), dtype, scratch / "head")
    arguments.append(f"--drafter={source}{comma}{rest}")
    return describe_machine() | {"dtype": str(dtype)}, arguments


def _start(
    row: Row,
    arguments: list[str],
    environment: dict[str, str],
    settings: StartupSettings,
    report: Report,
    out: Path | None,
) -> None:
    serves = row["command"] == "serve"
    own = [_PROMPT, "--raw", "--seed=0", f"--max-tokens={_ANSWER_TOKENS}"]
    if serves:
        own = ["--port=0", "--served-model-name=timed"]
    log = out and out / f"startup-{row['command']}-{row['start']}.log"
    with Command([row["command"], *arguments, *own], environment, log) as command:
        url = None
        with noting_failure(row):
            if serves:
                url = _time_server(command, row)
            else:
                _time_generate(command, row)
        report.add("startup", row, out)
        if url is not None and row["start"] == "second":
            for concurrency in settings.concurrencies:
                report.table("serve").append(_load(url, concurrency, settings))  # which has shown the row
                report.save(out)


def _time_generate(command: Command, row: Row) -> None:
    answered = command.first_output()
    row["loaded_s"], _ = command.wait_for("Loading")
    row["first_token_s"] = answered - row["loaded_s"]


def _time_server(command: Command, row: Row) -> str:
    """Returns its URL."""
    listening, line = command.wait_for("Serving")
    url = line.split()[-1]
    row["loaded_s"], _ = command.wait_for("Loading")
    row["listening_s"] = listening - row["loaded_s"]
    asyncio.run(_ask(url))
    row["first_answer_s"] = command.now() - row["loaded_s"]
    ready, line = command.wait_for("Every batch size is ready", "Compiling failed")
    if "failed" in line:
        raise GenerationError(line)
    row["every_batch_s"] = ready - row["loaded_s"]
    return url


async def _ask(url: str) -> None:
    body = {"model": "timed", "prompt": _PROMPT, "max_tokens": _ANSWER_TOKENS, "seed": 0}
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None), raise_for_status=True) as session,
        session.post(f"{url}/completions", json=body) as response,
    ):
        await response.read()


def _load(url: str, concurrency: int, settings: StartupSettings) -> Row:
    load = LoadSettings(
        url=url,
        concurrencies=[concurrency],
        requests=2 * concurrency,  # so that some join a batch that is under way
        context=settings.context,
        max_tokens=settings.max_tokens,
    )
    row: Row = {"concurrency": concurrency}
    with noting_failure(row):
        row |= run_load_benchmark(load, None, None).tables["serve"][0]
    return row
