"""Options and set-up that several commands share."""

import gc
import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.cli.compile_cache import keep_compiled_programs as keep_compiled_programs
from specjax.engine.params.drafter_config import DrafterConfig
from specjax.paths import expand

Model = Annotated[str, typer.Argument(help="A hub id, a Hugging Face folder or a converted folder.")]
Revision = Annotated[str | None, typer.Option(help="The commit, tag or branch on the hub.", show_default="main")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16, float16, or auto: as stored.")]
Backend = Annotated[str, typer.Option(help="mosaic, mosaic-sm80, native, xla, or auto: the fastest for the device.")]
Quantization = Annotated[
    str | None, typer.Option(help="A scheme, such as int8, fp8 or int4, to pack the weights as they load.")
]
GpuWeightsPercent = Annotated[float, typer.Option(help="From 0 to 1. Below 1, the other weights stream from the host.")]
QuantizeEmbeddings = Annotated[bool, typer.Option(help="Pack the embedding tables in int8.")]
KvCacheDtype = Annotated[str, typer.Option(help="int8, fp8, or auto: the model's dtype.")]
Acceptance = Annotated[
    str, typer.Option(help="shared-noise, rejection, threshold:SINGLE,ACCUMULATED or typical[:THRESHOLD,ALPHA].")
]


def option(text: str, default: str | bool = True) -> Any:
    """`default` is what the help shows as the default."""
    return typer.Option(help=text, show_default=default)


def import_engine() -> None:
    """With it comes JAX, which `--help` and bad arguments should not wait for.

    Imports make a great many objects that stay, which the garbage collector would walk again and again.
    """
    if "specjax.engine.llm" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("specjax.engine.llm")
        gc.freeze()
    finally:
        gc.enable()


def drafter_config(text: str) -> DrafterConfig:
    config = DrafterConfig.parse(text)
    if ":" in str(config.source):
        sys.path.append(str(Path.cwd()))  # an installed command does not look there for the factory's module
    return config


def at_home(path: Path | None) -> Path | None:
    """A shell leaves the ~ in `--out=~/x` as it is."""
    return path and expand(path)
