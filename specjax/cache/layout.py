"""Which layers share a pool, and which pools share a page table.

Layers with equal heads share one array, so that committing a path is one gather and one scatter for each. Layers that
see everything keep all of a row's pages. Layers with a window have a table of their own, and give their pages back.
Recurrent layers keep one state for each row, in a pool with no pages.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from specjax.cache.recurrent import StatePool
from specjax.cache.spec import LayerSpec, attention_specs, is_recurrent
from specjax.cache.stages import ONE_STAGE, Stages
from specjax.errors import ConfigError
from specjax.kernels.recurrent.tokens import RecurrentSpec
from specjax.paged_attention.pages import pages_for
from specjax.paged_attention.pool import Pool


@dataclasses.dataclass(frozen=True)
class Window:
    """What a row has to keep in a table whose readers do not see all of it."""

    sinks: int
    horizon: int

    def behind(self, position: int, page_size: int) -> range:
        """The columns whose pages no token from this position on can see."""
        return range(pages_for(self.sinks, page_size), (position - self.horizon) // page_size)

    def most_pages(self, ahead: int, page_size: int) -> int:
        """That a row holds at any one time, if it writes this many slots before it gives pages back."""
        return pages_for(self.sinks, page_size) + pages_for(self.horizon + ahead, page_size) + 1


@dataclasses.dataclass(frozen=True)
class CacheGroup:
    layers: tuple[int, ...]
    table: int
    kv_heads: int
    head_dim: int
    dtype: np.dtype

    def create_pool(self, num_pages: int, page_size: int, stages: Stages) -> Pool:
        return Pool.create(stages.depth(self.layers), num_pages, self.kv_heads, page_size, self.head_dim, self.dtype)


@dataclasses.dataclass(frozen=True)
class RecurrentGroup:
    layers: tuple[int, ...]
    spec: RecurrentSpec

    @classmethod
    def among(cls, specs: Sequence[LayerSpec]) -> Self | None:
        own = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, RecurrentSpec)}
        if len(set(own.values())) > 1:
            raise ConfigError("A model's recurrent layers must all have the same sizes")
        return cls(tuple(own), own[min(own)]) if own else None


@dataclasses.dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    windows: tuple[Window | None, ...]  # for each table; None keeps every page. A drafter's pool is on the first
    recurrent: RecurrentGroup | None = None
    stages: Stages = ONE_STAGE

    @classmethod
    def whole(cls, specs: Sequence[LayerSpec]) -> Self:
        """One table, from which no page is freed while its row runs."""
        return cls._grouped(specs, (None,))

    @classmethod
    def sliding(cls, specs: Sequence[LayerSpec], drafter_horizon: int | None, *, drafter_has_pool: bool) -> Self:
        """A drafter reads that far back in its own pool, or if it has none, in the target's.

        A model with recurrent layers is scored from its first token on, and so keeps every page.
        """
        windowed = [spec for spec in attention_specs(specs).values() if spec.window is not None]
        if not windowed or is_recurrent(specs) or (drafter_horizon is None and not drafter_has_pool):
            return cls.whole(specs)
        one_table = len(windowed) == len(attention_specs(specs)) and drafter_horizon is not None
        horizons = [spec.window or 0 for spec in windowed]
        if one_table or not drafter_has_pool:
            horizons.append(drafter_horizon or 0)
        window = Window(max(spec.sinks for spec in windowed), max(horizons))
        return cls._grouped(specs, (window,) if one_table else (None, window))

    @classmethod
    def _grouped(cls, specs: Sequence[LayerSpec], windows: tuple[Window | None, ...]) -> Self:
        layers = collections.defaultdict(list)
        for layer, spec in attention_specs(specs).items():
            table = 0 if spec.window is None else len(windows) - 1
            layers[table, spec.kv_heads, spec.head_dim, spec.dtype].append(layer)
        groups = tuple(CacheGroup(tuple(members), *key) for key, members in layers.items())
        return cls(groups, windows, RecurrentGroup.among(specs))

    def in_stages(self, stages: Stages) -> Self:
        """With pools that hold only the layers of a device's own stage."""
        return dataclasses.replace(self, stages=stages)

    def find(self, layer: int) -> tuple[int, int]:
        """A layer's group, and its index in that group's pool."""
        group = next(index for index, group in enumerate(self.groups) if layer in group.layers)
        return group, self.stages.index(layer, self.groups[group].layers)

    def create_pools(self, num_pages: Sequence[int], page_size: int) -> tuple[Pool, ...]:
        """With this many pages for each table."""
        return tuple(group.create_pool(num_pages[group.table], page_size, self.stages) for group in self.groups)

    def create_states(self, slots: int) -> StatePool | None:
        group = self.recurrent
        return None if group is None else StatePool.create(group.spec, self.stages.depth(group.layers), slots)
