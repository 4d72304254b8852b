"""`specjax transcribe`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from specjax.atomic import write_atomically
from specjax.cli.compiling import CompileClock
from specjax.cli.engine import Engine, with_engine_options
from specjax.engine.params.transcription import TranscriptionParams
from specjax.errors import RequestError, brief
from specjax.media.transcription import FORMATS, Transcription
from specjax.paths import expand
from specjax.terminal import say, show

if TYPE_CHECKING:
    from specjax.engine.llm import LLM

_SUFFIXES = {"text": "txt", "verbose_json": "json"}
_ANY_RATE = 16_000


@with_engine_options
def transcribe(
    engine: Engine,
    files: Annotated[list[Path], typer.Argument(help="Recordings: WAV, FLAC, MP3 or Ogg.")],
    language: Annotated[str | None, typer.Option(help="A code such as de.", show_default="detected")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write it in English.")] = False,
    prompt: Annotated[str | None, typer.Option(help="Text that seems to come before, such as names.")] = None,
    kind: Annotated[str, typer.Option("--format", help=f"{', '.join(FORMATS)}.")] = "text",
    out: Annotated[Path | None, typer.Option(help="A folder for a file for each.", show_default="stdout")] = None,
) -> None:
    """Write down what is said in recordings."""
    if kind not in FORMATS:
        raise RequestError(f"--format must be one of {', '.join(FORMATS)}, not {kind!r}")
    destinations = _destinations(files, kind, out)
    _check_headers(files)
    params = TranscriptionParams(
        language=language,
        task="translate" if translate else "transcribe",
        prompt=prompt,
        logprobs=kind == "verbose_json",
        lora=engine.only_lora,
    )
    llm = engine.load(max_num_seqs=1)
    llm.transcribe_windows(None, params)  # a fault in the options is raised once, and not for every file

    failed = 0
    with CompileClock() as clock:
        for file, destination in zip(files, destinations, strict=True):
            began = clock.now()
            try:
                result = _with_progress(llm, file, params)
                _write(result.formatted(kind), destination)
            except RequestError as error:
                say(f"error: {error}")
                failed += 1
                continue
            say(
                f"{file}: {result.duration:.1f} s of {result.language_name.title()} in {clock.now() - began:.1f} s, "
                f"apart from compiling; {result.tokens / max(result.rounds, 1):.2f} tokens a round"
            )
    if failed:
        sys.exit(f"error: {failed} of the {len(files)} files failed")


def _destinations(files: list[Path], kind: str, out: Path | None) -> list[Path | None]:
    if out is None:
        if len(files) > 1 and kind in ("srt", "vtt"):
            raise RequestError("Subtitles for several recordings need a file each; give --out FOLDER")
        return [None] * len(files)
    paths = [expand(out) / f"{file.stem}.{_SUFFIXES.get(kind, kind)}" for file in files]
    for path in paths:
        if paths.count(path) > 1:
            raise RequestError(f"Two of the recordings would both be written to {path}")
        if path.exists():
            raise RequestError(f"{path} exists already; remove it, or choose another folder")
    try:
        expand(out).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(f"Cannot make the folder {out}: {brief(error)}") from None
    return [*paths]


def _check_headers(files: list[Path]) -> None:
    """Before the model loads. A pipe can be read only once."""
    from specjax.media.audio import open_recording

    for file in files:
        if not expand(file).is_fifo():
            with open_recording(file, _ANY_RATE):
                pass


def _with_progress(llm: LLM, file: Path, params: TranscriptionParams) -> Transcription:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns: tuple[Any, ...] = "Transcribing", BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        for progress in llm.transcribe_windows(file, params):
            bar.update(task, total=progress.so_far.duration, completed=progress.seconds)
    return progress.so_far


def _write(text: str, destination: Path | None) -> None:
    if destination is None:
        return show(text, end="")
    try:
        write_atomically(destination, text.encode())
    except OSError as error:
        raise RequestError(f"Cannot write {destination}: {brief(error)}") from None
