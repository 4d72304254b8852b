"""A layer whose MLP is a mixture of experts."""

import jax

from specjax.cache.spec import Cache
from specjax.model.layers.block import Block, Hidden
from specjax.model.layers.experts import feed_forward
from specjax.model.layers.rope import Rotation


class ExpertBlock(Block):
    """A tree's dead nodes, rows that are not running and a chunk's padding go to no expert."""

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        with jax.named_scope("attention"):
            x, cache = self.attention(x, rotation, cache, layer, norm=self.norm, residual=x)
        with jax.named_scope("mlp"):
            return feed_forward(self.mlp, x, cache, residual=x), cache
