"""`specjax convert`."""

from pathlib import Path
from typing import Annotated

import typer

from specjax.cli import common


def convert(
    source: common.Model,
    out: Annotated[Path, typer.Argument(help="The folder to write: new, empty, or an earlier conversion.")],
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16.", show_default="as stored in the source")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(help="Pack the matrices in a scheme, such as int8, fp8 or int4.")
    ] = None,
    quantize_embeddings: common.QuantizeEmbeddings = False,
    revision: common.Revision = None,
) -> None:
    """Write a checkpoint as an Orbax folder, with its config, tokenizer and chat template."""
    from specjax.model.loading import conversion  # imports JAX, which `--help` should not wait for

    folder = conversion.convert(
        source,
        out,
        dtype,
        quantization=quantize,
        quantize_embeddings=quantize_embeddings,
        revision=revision,
        progress=True,
    )
    typer.echo(folder)
