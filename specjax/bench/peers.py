"""Runs transformers in another process. That must come first, before JAX takes the GPU's memory."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.bench.results.report import Report, Row
from specjax.bench.settings import DecodingSettings
from specjax.bench.workloads.models import is_preset, is_random
from specjax.checkpoint.folder import open_checkpoint
from specjax.checkpoint.tokenizer_files import needs_its_class
from specjax.engine.params.drafter_config import DrafterConfig
from specjax.errors import CheckpointError, ConfigError
from specjax.model.loading.kinds import head_kind, open_target
from specjax.model.presets import all_presets

_SCRIPT = Path(__file__).with_name("transformers_peer.py")
_DEFAULT_DEPTH = 4


def peer_rows(settings: DecodingSettings, report: Report, work: dict[str, Any]) -> Iterator[Row]:
    """The peer's rows, as they come. Its versions, or why it could not run, go into the report."""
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
    python = settings.peer_python or sys.executable
    about: Row = {"python": str(python)}
    report.tables["peer"] = [about]
    try:
        # With -P, the script's neighbours cannot hide modules of the same names.
        process = subprocess.Popen([python, "-P", _SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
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
