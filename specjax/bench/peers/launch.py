"""Runs each peer in a process of its own. That must come first, before JAX takes the GPU's memory."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.bench.results.report import Report, Row
from specjax.bench.settings import DecodingSettings, RoundsSettings
from specjax.bench.workloads.models import is_preset, is_random
from specjax.checkpoint.folder import open_checkpoint
from specjax.checkpoint.tokenizer_files import needs_its_class
from specjax.engine.params.drafter_config import DrafterConfig
from specjax.errors import CheckpointError, ConfigError
from specjax.model.config import ModelConfig
from specjax.model.loading.kinds import head_kind, open_target
from specjax.model.presets import all_presets

# This folder is imported as a package of its own. It comes last on the path, so its neighbours hide no other module.
_PROGRAM = """
import sys
sys.path.append({parent!r})
from peers import protocol, {module}
protocol.answer({module}.Peer)
"""
_GPT_FAST_FAMILIES = ("llama", "mistral")
_DEFAULT_DEPTH = 4


def transformers_rows(settings: DecodingSettings, report: Report, work: dict[str, Any]) -> Iterator[Row]:
    drafts = {
        name: _describe(str(config.source), config.revision) | {"depth": config.depth or _DEFAULT_DEPTH}
        for name, config in settings.drafters.items()
        if _is_draft_model(config)
    }
    model = _describe(settings.model)
    job = {"mode": report.mode, "model": model, "dtype": settings.dtype, "drafts": drafts} | work
    if "folder" in model:  # so that it splits text as the engine does
        named = needs_its_class(Path(model["folder"]))
        job["tokenizer_class"] = "AutoTokenizer" if named else "PreTrainedTokenizerFast"
    report.tables["peer"] = []  # a run that resumes has the entry of the one before
    return _rows("transformers_peer", job, settings, report)


def check_gpt_fast_runs(config: ModelConfig) -> None:
    is_plain = config.head_dim * config.num_heads == config.hidden_size and not any(config.windows or ())
    if config.model_type not in _GPT_FAST_FAMILIES or not is_plain:
        raise ConfigError(
            "gpt-fast runs only Llama's and Mistral's layers, with no window and with heads that divide the width; "
            "leave out --gpt-fast"
        )


def gpt_fast_rows(settings: RoundsSettings, config: ModelConfig, report: Report, work: dict[str, Any]) -> Iterator[Row]:
    sizes = {
        "block_size": config.max_positions,
        "vocab_size": config.vocab_size,
        "n_layer": config.num_layers,
        "n_head": config.num_heads,
        "n_local_heads": config.num_kv_heads,
        "dim": config.hidden_size,
        "intermediate_size": config.intermediate_size,
    }
    job = {"mode": report.mode, "checkout": str(settings.gpt_fast), "sizes": sizes} | work
    return _rows(
        "gpt_fast_peer", job | {"dtype": settings.dtype, "quantization": settings.quantization}, settings, report
    )


def _rows(module: str, job: dict[str, Any], settings: DecodingSettings, report: Report) -> Iterator[Row]:
    """The peer's rows, as they come. Its versions, or why it could not run, go into the report."""
    python = settings.peer_python or sys.executable
    about: Row = {"python": str(python)}
    report.table("peer").append(about)
    program = _PROGRAM.format(parent=str(Path(__file__).parents[1]), module=module)
    try:
        process = subprocess.Popen(
            [python, "-P", "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
    except OSError as error:
        raise ConfigError(f"Cannot run --peer-python {python}: {error.strerror}") from error
    assert process.stdin and process.stdout
    try:
        with contextlib.suppress(BrokenPipeError), process.stdin:
            json.dump(job, process.stdin)
        for row in map(json.loads, process.stdout):
            if row.keys() <= {"about", "error"}:
                about |= row.get("about", row)
            else:
                yield row
        if status := process.wait():
            about["error"] = f"The peer's process ended with the status {status}"
    finally:
        process.kill()
        process.wait()
        process.stdout.close()


def _is_draft_model(config: DrafterConfig) -> bool:
    if is_random(config.source):
        return is_preset(config.source)
    if config.source in ("ngram", "suffix", "self"):
        return False
    try:
        return head_kind(open_checkpoint(str(config.source), revision=config.revision)) is None
    except CheckpointError:
        return False  # a factory, or a mistake that building the drafter will report


def _describe(model: str, revision: str | None = None) -> dict[str, Any]:
    if not is_preset(model):
        return {"folder": str(open_target(model, revision=revision).folder)}
    return {"config": {**all_presets()[model.lower()], "eos_token_id": None}}
