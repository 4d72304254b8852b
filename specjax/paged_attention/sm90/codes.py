"""A ring of 8-bit pages and their scales in shared memory, which one warpgroup fetches and widens to 16 bits."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.sm90 import Ref, across, swizzled
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.sm90.block import Block

KEYS, VALUES = 0, 1

# A thread has runs of 8 entries in only two slots, and neighbouring threads have slots that lie in different banks.
RUNS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 32), (16, 32), (8, 32), (8,))), warp_dims=(-7,), lane_dims=(-2, -3), vector_dim=-1
)


class Ring(NamedTuple):
    codes: Ref
    scales: Ref
    ready: Ref

    @classmethod
    def scratch(cls, dim: int) -> Self:
        stages = 4 if dim <= 128 else 2
        return cls(
            plgpu.SMEM((stages, 2, PAGE_SIZE, dim), jnp.int8, transforms=swizzled(dim, itemsize=1)),
            plgpu.SMEM((stages, 2, PAGE_SIZE), jnp.bfloat16),
            plgpu.Barrier(num_barriers=stages, num_arrivals=1 + len(_copies(dim))),
        )

    @property
    def stages(self) -> int:
        """Pages in flight."""
        return self.codes.shape[0]

    def start(self, block: Block) -> None:
        for stage, page in enumerate([block.page(stage) for stage in range(self.stages)]):
            pl.when(stage < block.steps)(functools.partial(self._fetch, block, page, stage))

    @contextlib.contextmanager
    def holding(self, block: Block, step: Array) -> Iterator[None]:
        """Within this, widen the step's page and then `commit_smem`, so that the next copy cannot overtake a read."""
        stage = lax.rem(step, self.stages)
        later_page = block.page(step + self.stages)
        plgpu.barrier_wait(self.ready.at[stage])
        yield
        pl.when(step + self.stages < block.steps)(lambda: self._fetch(block, later_page, stage))

    def widened(self, block: Block, step: Array, kind: int, layout: Any = RUNS) -> Float[Array, "page_size D"]:
        """Each code times its scale, rounded once to the queries' type."""
        stage = lax.rem(step, self.stages)
        by_slot = layout.reduce(1)
        dtype = block.queries.dtype
        # The matrix layout would read two bytes at a time.
        read_as = plgpu.Layout.WGMMA_UPCAST_2X if layout is plgpu.Layout.WGMMA else layout
        codes = plgpu.layout_cast(plgpu.load(self.codes.at[stage, kind], layout=read_as), layout)
        scales = plgpu.load(self.scales.at[stage, kind], layout=by_slot, optimized=False)
        if kind == VALUES:  # a weight of zero does not cancel a stale NaN
            written = plgpu.broadcasted_iota(jnp.int32, scales.shape, 0, layout=by_slot) < block.written(step)
            scales = jnp.where(written, scales, 0)
            if block.pool.code != jnp.int8:
                codes &= across(jnp.where(written, -1, 0).astype(jnp.int8), codes.shape[1])

        if block.pool.code != jnp.int8:  # Hopper cannot turn float8 into bfloat16 directly
            codes = lax.bitcast_convert_type(codes, block.pool.code).astype(jnp.float32)
        product = jnp.promote_types(dtype, scales.dtype)  # float32 for float16, whose range is too small for a scale
        codes = codes.astype(jnp.bfloat16).astype(product)
        return (codes * across(scales.astype(product), codes.shape[1])).astype(dtype)

    def _fetch(self, block: Block, page: Array, stage: Array | int) -> None:
        ready = self.ready.at[stage]
        for kinds in _copies(self.codes.shape[-1]):
            codes = block.pool.data.at[block.layer, page, kinds, block.kv_head]
            plgpu.copy_gmem_to_smem(codes, self.codes.at[stage, kinds], ready)
        plgpu.copy_gmem_to_smem(block.pool.scales.at[block.layer, page, :, block.kv_head], self.scales.at[stage], ready)


def _copies(dim: int) -> list[int | slice]:
    """Keys and values come in one copy, unless a head spans two tiles, for which that copy would need a sixth axis."""
    return [slice(None)] if dim <= 128 else [KEYS, VALUES]
