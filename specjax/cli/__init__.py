"""The `specjax` command. Results go to stdout; progress, summaries and errors go to stderr."""

import sys
from collections.abc import Sequence

import typer

from specjax.cli.bench import bench
from specjax.cli.chat import chat
from specjax.cli.convert import convert
from specjax.cli.generate import generate
from specjax.cli.serve import serve
from specjax.cli.train import train
from specjax.errors import SpecjaxError

app = typer.Typer(
    help="Speculative decoding for Llama-family models in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command()(chat)
app.command()(serve)
app.command()(convert)
app.command()(train)
app.add_typer(bench, name="bench")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        app(argv, prog_name="specjax")
    except SpecjaxError as error:
        sys.exit(f"error: {error}")
