"""How the engine's programs are compiled: for one device, or as the same program on every device of a mesh."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from specjax.cache.recurrent import StatePool
from specjax.decode.controls.pipeline import Controls
from specjax.decode.drafting.drafter import Memory
from specjax.decode.loop import COMPILER_OPTIONS
from specjax.decode.rows import DraftSettings, Rows
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.sampling.sampler import Sampling
from specjax.decode.state import Speculator, State
from specjax.engine.executor.transfer import Report, SearchReport
from specjax.model.adapters.lora import Adapters
from specjax.model.adapters.prompt_vectors import with_vectors
from specjax.model.encoder_decoder import reading
from specjax.model.encoders.encoder import EncoderPass
from specjax.model.parallel.mesh import REPLICATED, STACKED, STAGE, is_stacked, mesh_of
from specjax.model.row_media import RowMedia
from specjax.paged_attention.pages import PageTable
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct, static

_OPTIONS = COMPILER_OPTIONS | {
    # Hosts that shared the tuning would wait for one that has found the program in its cache.
    "xla_gpu_shard_autotuning": False,
    # This pass counts a donated pool twice. With a large one it sees a shortage that is not there, and warns.
    "xla_disable_hlo_passes": "rematerialization",
}


class _Stacked(Struct):
    """Marks a weight that is split, as a tracer does not show it."""

    array: Array


class Flat(Struct):
    """A speculator or an encoder, taken apart once. Walking a model's modules on every call would cost milliseconds."""

    leaves: list[Array | _Stacked]
    structure: Any = static()
    mesh: Mesh | None = static()
    places: tuple[int, ...] | None = static(default=None)  # of each leaf in `leaves`, where stages share them
    adapters: Adapters | None = None
    vectors: Float[Array, "N H"] | None = None
    source_pools: tuple[Pool, ...] = ()  # for an encoder-decoder target, and then for its draft model

    @classmethod
    def of(cls, network: object) -> Self:
        leaves, structure = jax.tree.flatten(network)
        mesh = mesh_of(leaves)
        places = None
        if mesh is not None and mesh.shape[STAGE] > 1:  # or XLA would count the whole model as each device's
            distinct = {id(leaf): leaf for leaf in leaves}
            numbers = {key: number for number, key in enumerate(distinct)}
            places = tuple(numbers[id(leaf)] for leaf in leaves)
            leaves = list(distinct.values())
        return cls([_Stacked(leaf) if is_stacked(leaf) else leaf for leaf in leaves], structure, mesh, places)

    def unflattened(self) -> Any:
        leaves = jax.tree.leaves(self.leaves)
        return jax.tree.unflatten(self.structure, leaves if self.places is None else [leaves[at] for at in self.places])

    def for_rows(self, rows: Rows, *, in_prompt: bool = False) -> Speculator:
        """Only a pass over a prompt can meet the features that join the first layers."""
        return self.whole(rows.adapter, rows.media, deep=in_prompt)

    def whole(
        self, adapter: Int[Array, " B"] | None = None, media: RowMedia | None = None, *, deep: bool = False
    ) -> Speculator:
        """The speculator for rows with these adapters and media."""
        speculator = self.unflattened()
        target: Any = (
            speculator.target if self.vectors is None else with_vectors(speculator.target, self.vectors, deep=deep)
        )
        if self.adapters and adapter is not None:
            target = self.adapters.apply(target, adapter)
        if media is not None and media.has_own_positions:
            target = target.with_media(media)
        speculator = speculator.replace(target=target)
        return speculator if media is None or not self.source_pools else reading(speculator, self.source_pools, media)


_SPLIT = (_Stacked, Adapters, Pool, StatePool, Memory)
_REPLICATED = (
    Rows,
    DraftSettings,
    PageTable,
    Sampling,
    Controls,
    Logprobs,
    Report,
    SearchReport,
    EncoderPass,
    RowMedia,
)
_BY_FIELD = (Flat, State)


def program(*settings: str, donate: str | tuple[()] = "state") -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a function of a `Flat`, then arrays, then the static `settings`, all given by position."""

    def compiled(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            count = len(arguments) - len(settings)
            return on_each_device(lambda *arrays: function(*arrays, *arguments[count:]), *arguments[:count])

        # A program that reads no weights still takes its device from them.
        options: dict[str, Any] = {"keep_unused": not donate, "compiler_options": _OPTIONS}
        return jax.jit(run, static_argnames=settings, donate_argnames=donate, **options)

    return compiled


def on_each_device(function: Callable[..., Any], flat: Flat, *arguments: Any) -> Any:
    """Split weights, pools and drafters' memories are each device's own. All else is computed alike on every one."""
    if flat.mesh is None:
        return function(flat, *arguments)
    shapes = []

    def sorted_results(*arguments: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        parts, shape = jax.tree.flatten(function(*arguments), is_leaf=_is_placed_whole)
        shapes.append(shape)
        own = {index: part for index, part in enumerate(parts) if isinstance(part, _SPLIT)}
        return own, {index: part for index, part in enumerate(parts) if index not in own}

    def placement(part: object) -> PartitionSpec:
        return STACKED if isinstance(part, _SPLIT) else REPLICATED

    specs = jax.tree.map(placement, (flat, *arguments), is_leaf=_is_placed_whole)
    mapped = jax.shard_map(
        sorted_results, mesh=flat.mesh, in_specs=specs, out_specs=(STACKED, REPLICATED), check_vma=False
    )
    own, shared = mapped(flat, *arguments)
    return jax.tree.unflatten(shapes[0], [part for _, part in sorted((own | shared).items())])


def _is_placed_whole(part: object) -> bool:
    """State that is wrongly taken as replicated gives wrong text and no error. So none is by default."""
    if isinstance(part, Struct) and not isinstance(part, (*_SPLIT, *_REPLICATED, *_BY_FIELD)):
        raise TypeError(f"{__name__} does not say how devices share a {type(part).__name__}")
    return isinstance(part, (*_SPLIT, *_REPLICATED))
