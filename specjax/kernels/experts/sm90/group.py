"""Tokens into tiles. A block copies one token to its rows. Nothing writes an empty row, or a tile not in use.

With few tokens a block first counts all their choices, to find its rows, where XLA would launch a dozen kernels.
"""

import functools
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.experts.grouped import Groups, tiling
from specjax.kernels.experts.sm90.common import COMPILER_PARAMS, indices, load, spread
from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.sm90 import ROWS, Ref, store_anyhow

_MOST_COUNTED = 512  # choices, of which a thread holds a quarter
_MATRIX = plgpu.Layout.WGMMA
_EARLIER = 1 << 16  # one sum counts an expert's tokens, and in these units those before the block's own
_RUN = 64  # a copy takes at most 256 elements along an axis


@lowered_once("num_experts")
def group(
    x: Float[Array, "T K"], chosen: Int[Array, "T k"], *, num_experts: int
) -> tuple[Float[Array, "tiles M K"], Int[Array, " tiles"], Int[Array, "1"], Int[Array, "T k"]]:
    """The tiles of tokens, and the `experts`, `used` and `places` of their `Groups`."""
    tokens, inputs = x.shape
    tiles, height = tiling(tokens, chosen.shape[1], num_experts, 8)
    runs = x.reshape(tokens, inputs // _RUN, _RUN)
    tiled = jax.ShapeDtypeStruct((tiles * height, *runs.shape[1:]), x.dtype)
    scratch: dict[str, Any] = {"fetched": plgpu.SMEM(runs.shape[1:], x.dtype), "ready": plgpu.Barrier()}
    launch = functools.partial(plgpu.kernel, grid=(tokens,), grid_names=("token",), compiler_params=COMPILER_PARAMS)
    if chosen.size > _MOST_COUNTED:
        groups = Groups.of(chosen, num_experts, multiple=8)
        rows = launch(_spread, out_type=tiled, scratch_types=scratch, kernel_name="spread")(runs, groups.places)
        return rows.reshape(tiles, height, inputs), groups.experts, groups.used[None], groups.places

    rows, experts, used, places = launch(
        functools.partial(_count_and_spread, num_experts=num_experts),
        out_type=(tiled, *(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((tiles,), (1,), chosen.shape))),
        scratch_types=scratch | {"tallies": plgpu.SMEM((num_experts + -num_experts % ROWS,), jnp.int32)},
        kernel_name="count_and_spread",
    )(runs, jnp.pad(chosen.ravel(), (0, -chosen.size % 8), constant_values=-1))
    return rows.reshape(tiles, height, inputs), experts, used, places


def _spread(x: Ref, places: Ref, rows: Ref, *, fetched: Ref, ready: Ref) -> None:
    token = lax.axis_index("token")
    plgpu.copy_gmem_to_smem(x.at[token], fetched, ready)
    own = [places[token, choice] for choice in range(places.shape[1])]
    plgpu.barrier_wait(ready)
    for place in own:
        pl.when(place < len(rows))(functools.partial(plgpu.copy_smem_to_gmem, fetched, rows.at[place]))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _count_and_spread(
    x: Ref,
    chosen: Ref,
    rows: Ref,
    experts: Ref,
    used: Ref,
    places: Ref,
    *,
    fetched: Ref,
    tallies: Ref,
    ready: Ref,
    num_experts: int,
) -> None:
    token = lax.axis_index("token")
    top_k = places.shape[1]
    height = len(rows) // len(experts)
    shape = (ROWS, len(chosen))

    plgpu.copy_gmem_to_smem(x.at[token], fetched, ready)
    own = [chosen[token * top_k + choice] for choice in range(top_k)]
    every = spread(load(chosen, _MATRIX.reduce(0)), shape, 1, _MATRIX)
    worth = jnp.where(plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=_MATRIX) < token * top_k, _EARLIER + 1, 1)

    @pl.loop(0, len(tallies) // ROWS)
    def _(piece: Array) -> None:
        ids = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=_MATRIX) + piece * ROWS
        store_anyhow(tallies.at[pl.ds(piece * ROWS, ROWS)], jnp.where(every == ids, worth, 0).sum(axis=1))

    plgpu.commit_smem()
    ids = indices(len(tallies))
    tally = jnp.where(ids < num_experts, load(tallies), 0)
    needed = lax.div((tally & _EARLIER - 1) + (height - 1), height)
    earlier = lax.div(tally, _EARLIER)
    total = needed.sum()

    @pl.when(token == 0)
    def _() -> None:
        used[0] = total

    def send(expert: Array, place: Array, is_first: Array) -> None:
        plgpu.copy_smem_to_gmem(fetched, rows.at[place])

        @pl.when(is_first)
        def _() -> None:
            experts[lax.div(place, height)] = expert

    plgpu.barrier_wait(ready)
    for choice, expert in enumerate(own):
        place = jnp.where(ids < expert, needed * height, jnp.where(ids == expert, earlier, 0)).sum()
        is_real = (expert >= 0) & (expert < num_experts)
        places[token, choice] = jnp.where(is_real, place, len(rows))
        pl.when(is_real)(functools.partial(send, expert, place, lax.rem(place, height) == 0))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
