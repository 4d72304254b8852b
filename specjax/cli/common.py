"""Options and set-up that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from specjax.engine.drafter_config import DrafterConfig
from specjax.errors import DrafterError

Model = Annotated[str, typer.Argument(help="A hub id, a Hugging Face folder or a converted folder.")]
Dtype = Annotated[str, typer.Option(help="float32, bfloat16, float16, or auto: as stored, but float32 on a CPU.")]
Backend = Annotated[str, typer.Option(help="mosaic, xla, or auto: Mosaic kernels wherever they can run.")]


def drafter_option(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Speculation", show_default=False)


DraftDepth = Annotated[int | None, drafter_option("The most drafts on one path.")]
DraftTopK = Annotated[int | None, drafter_option("The branches at each depth; 1 is a chain.")]
TreeSize = Annotated[int | None, drafter_option("The nodes that the target verifies in a round.")]


def drafter_config(source: str | None, **settings: Any) -> DrafterConfig | None:
    if source is not None:
        return DrafterConfig(source, **settings)
    if given := [name for name, value in settings.items() if value is not None]:
        raise DrafterError(f"The drafter's {given[0]} is set, and there is no --drafter")
    return None


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent compilation cache, unless JAX_COMPILATION_CACHE_DIR has chosen its place already."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache_home / "specjax" / "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
