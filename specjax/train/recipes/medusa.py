"""Training Medusa's heads, and fitting a tree to them."""

import dataclasses
import heapq
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.model.config import ModelConfig
from specjax.model.draft.export import export_medusa
from specjax.model.draft.medusa import MedusaConfig, MedusaHeads
from specjax.model.draft.medusa_loader import medusa_names
from specjax.model.target import FINAL_STATE
from specjax.model.weight_map import Names
from specjax.train.data.batches import Batch
from specjax.train.data.teacher import States
from specjax.train.recipes.recipe import Guess, Recipe, Tally, cast
from specjax.train.settings import Plan

_DRAFTS = 31  # with the root, as many nodes as EAGLE-3's default tree


class MedusaRecipe(Recipe[MedusaHeads]):
    fits_its_tree = True

    @staticmethod
    def taps(target: ModelConfig) -> tuple[int, ...]:
        return (FINAL_STATE,)

    def create(self, plan: Plan, key: Array, batch: Batch, states: States) -> MedusaHeads:
        """Each head starts as the target's own."""
        target, drafted = self.target.config, len(self.token_ids)
        config = MedusaConfig(
            hidden_size=target.hidden_size,
            vocab_size=target.vocab_size,
            num_heads=self.depth,
            draft_vocab_size=drafted if drafted < target.vocab_size else None,
        )
        heads = MedusaHeads(config, rngs=nnx.Rngs(key))
        for head, output in zip(heads.heads, heads.outputs, strict=True):
            head.layers[0].weight.set_value(jnp.zeros_like(head.layers[0].weight[...]))
            output.weight.set_value(self.output_rows().astype(jnp.float32))
        if heads.token_map is not None:
            heads.token_map.set_value(self.token_ids)
        return heads

    def guess(self, network: MedusaHeads, tokens: Int[Array, "B T"], states: States) -> list[Guess]:
        return [Guess(logits) for logits in jnp.unstack(network(states[:, :, -1], self.target, self.depth), axis=2)]

    def export(self, network: MedusaHeads, held_out: Tally, folder: Path) -> None:
        heads = cast(network, self.target.dtype)
        heads.config = dataclasses.replace(heads.config, choices=fit_choices(held_out.accuracy, _DRAFTS))
        export_medusa(heads, folder)

    def tensor_names(self, network: MedusaHeads) -> Names:
        return medusa_names(network.config)


def fit_choices(accuracy: Float[np.ndarray, "depth ranks"], count: int) -> tuple[tuple[int, ...], ...]:
    """The `count` paths that are right most often, if heads err independently. A path never beats its parent."""
    # A better guess is not right less often; where it seems so, that is noise.
    accuracy = -np.sort(-accuracy, axis=1)
    chosen: list[tuple[int, ...]] = []
    frontier: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
    while frontier and len(chosen) <= count:
        minus_chance, path = heapq.heappop(frontier)
        chosen.append(path)
        for rank, chance in enumerate(accuracy[len(path)] if len(path) < len(accuracy) else ()):
            heapq.heappush(frontier, (minus_chance * float(chance), (*path, rank)))
    return tuple(sorted(chosen[1:], key=lambda path: (len(path), path)))
