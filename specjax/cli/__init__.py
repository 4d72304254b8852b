"""The `specjax` command. Results go to stdout; progress, summaries and errors go to stderr."""

import io
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from specjax import __version__, terminal
from specjax.cli.commands.bench import bench
from specjax.cli.commands.chat import chat
from specjax.cli.commands.convert import convert
from specjax.cli.commands.doctor import doctor
from specjax.cli.commands.generate import generate
from specjax.cli.commands.serve import serve
from specjax.cli.commands.train import train
from specjax.cli.commands.transcribe import transcribe
from specjax.cli.failures import reported
from specjax.cli.vllm_flags import TakesVllmFlags


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with reported():  # inside Typer, which would take Ctrl-C and a closed pipe for itself
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="Speculative decoding in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's tables cut the names of flags to fit, and take brackets for markup
)
app.command()(generate)
app.command()(chat)
app.command()(transcribe)
app.command(cls=TakesVllmFlags)(serve)
app.command(short_help="Write a checkpoint as an Orbax folder.")(convert)
app.command()(train)
app.command()(doctor)
app.add_typer(bench, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"specjax {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _printable_warning(message: object, category: type[Warning], filename: str, lineno: int, line: Any = None) -> str:
    return terminal.printable(f"{filename}:{lineno}: {category.__name__}: {message}\n")


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a model writes any character, whatever the locale has room for
    logging.setLogRecordFactory(terminal.PrintableRecord)
    warnings.formatwarning = _printable_warning
    app(argv, prog_name="specjax")
