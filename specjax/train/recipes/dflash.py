"""Training DFlash and DSpark: a block is drafted after every slot, and all blocks run side by side."""

from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.errors import TrainingError
from specjax.model.config import ModelConfig
from specjax.model.draft.dflash import DFlashConfig, DFlashNetwork, Sight, default_layer_ids, trainable_layers
from specjax.model.draft.dflash_loader import dflash_names
from specjax.model.draft.export import export_dflash
from specjax.model.draft.successors import SuccessorConfig
from specjax.model.layers.mlp import MLP
from specjax.model.target import FINAL_STATE, soft_cap
from specjax.model.weight_map import Names
from specjax.train.data.batches import Batch
from specjax.train.data.teacher import States
from specjax.train.recipes.attention import Blocks
from specjax.train.recipes.recipe import Guess, Recipe, Tally, cast
from specjax.train.recipes.scales import Scales, unit_scales
from specjax.train.settings import Plan

_LAYERS, _TAPS, _RANK = 3, 5, 256


class ScaledNetwork(nnx.Module):
    """A network that reads the target's states at unit size, and lacks the second copy of its key and value weights."""

    def __init__(self, network: DFlashNetwork, scales: Float[Array, "taps H"]) -> None:
        self.network = nnx.clone(network)
        del self.network.context_kv
        self.scales = Scales(scales)

    def folded(self) -> DFlashNetwork:
        """The network that does the same with the states as they are."""
        network = nnx.clone(self.network)
        network.fc.weight.set_value(network.fc.weight[...] * self.scales[...].reshape(-1))
        return network


class DFlashRecipe(Recipe[ScaledNetwork]):
    trained = nnx.All(nnx.Param, lambda path, _: path[-2:] != ("head", "weight"))
    successors: ClassVar[SuccessorConfig | None] = None

    @staticmethod
    def taps(target: ModelConfig) -> tuple[int, ...]:
        """Servers have no name for the embedding, and differ on whether the last layer's output is normed."""
        if target.num_layers < 2:
            raise TrainingError("A block drafter reads states between the target's layers, and it has only one layer")
        spread = default_layer_ids(target.num_layers, _TAPS)
        return (*sorted({min(max(layer + 1, 1), target.num_layers - 1) for layer in spread}), FINAL_STATE)

    def create(self, plan: Plan, key: Array, batch: Batch, states: States) -> ScaledNetwork:
        rngs = nnx.Rngs(key)
        network = DFlashNetwork(self._config(), rngs=rngs)
        # Whatever noise a network starts with, a short run has to spend its steps on erasing.
        for layer in network.layers:
            assert isinstance(layer.mlp, MLP)
            for linear in (layer.attention.out, layer.mlp.down):
                linear.weight.set_value(jnp.zeros_like(linear.weight[...]))
        network.norm.weight.set_value(self.target.norm.scale / 2)  # it is less sure
        if network.head is not None and network.id_offsets is not None:
            network.head.weight.set_value(self.output_rows().astype(jnp.float32))
            network.id_offsets.set_value(self.token_ids - jnp.arange(len(self.token_ids)))
        if network.successors is not None:
            before = network.successors.predecessor_codebook.weight
            after = network.successors.successor_codebook.weight
            before.set_value(jax.random.normal(rngs.params(), before.shape))
            after.set_value(jnp.zeros_like(after[...]))
        return ScaledNetwork(network, unit_scales(batch, states))

    def guess(self, network: ScaledNetwork, tokens: Int[Array, "B T"], states: States) -> list[Guess]:
        inner = network.network
        # Tokens that wrap around reach only blocks past the end, which no loss counts and no other block sees.
        final = self._blocks(inner, jnp.roll(tokens, -1, axis=1), states[:, :, :-1] * network.scales[...])
        each = []
        for depth, own in enumerate(jnp.unstack(final, axis=2)):
            logits = self._logits(inner, own)
            if (head := inner.successors) is not None:
                previous = head.predecessor_codebook.lookup(jnp.roll(tokens, -depth - 1, axis=1))
                logits += previous @ head.successor_codebook.weight[...].T
            each.append(Guess(logits, own))
        return each

    def export(self, network: ScaledNetwork, held_out: Tally, folder: Path) -> None:
        export_dflash(cast(network.folded(), self.target.dtype), folder)

    def tensor_names(self, network: ScaledNetwork) -> Names:
        names = {f"network.{path}": parts for path, parts in dflash_names(network.network.config).items()}
        return names | {"scales": ("state_scales",)}

    def _blocks(
        self, network: DFlashNetwork, newest: Int[Array, "B T"], taps: Float[Array, "B T taps H"]
    ) -> Float[Array, "B T depth H"]:
        batch, length = newest.shape
        positions = jnp.arange(length)[None]
        context = network.context_norm(network.fc(taps.reshape(batch, length, -1), "xla"))
        rotation = network.rotation(positions)
        attentions = [layer.attention for layer in network.layers]
        entries = [each.heads_of(each.qkv(context, "xla"), rotation).rotated()[1:] for each in attentions]
        cache = Blocks(tuple(entries))

        x = network.embed_blocks(newest, self.target).reshape(batch, -1, context.shape[-1])
        rotation = network.rotation((positions[..., None] + 1 + jnp.arange(network.config.block_size)).reshape(1, -1))
        for index, layer in enumerate(network.layers):
            x, cache = layer(x, rotation, cache, index)
        return network.norm(x.reshape(batch, length, -1, x.shape[-1])[:, :, -self.depth :])

    def _logits(self, network: DFlashNetwork, final: Float[Array, "B T H"]) -> Float[Array, "B T D"]:
        if network.head is not None:
            return final @ network.head.weight[...].T
        # Through plain rows, as the target's own head may be quantized.
        return soft_cap(final @ self.output_rows().T, self.target.config.logit_cap)

    def _config(self) -> DFlashConfig:
        target = self.target.config
        drafted = len(self.token_ids)
        first_slot_drafts = self.successors is not None  # as the servers expect of each kind
        return DFlashConfig(
            layers=trainable_layers(target, _LAYERS),
            sights=(Sight(),) * _LAYERS,
            taps=self.taps(target)[:-1],
            target_layers=target.num_layers,
            block_size=self.depth if first_slot_drafts else self.depth + 1,
            mask_token_id=target.vocab_size - 1,  # any will do, and the last is padding or rare
            first_slot_drafts=first_slot_drafts,
            draft_vocab_size=drafted if drafted < target.vocab_size else None,
            successors=self.successors,
        )


class DSparkRecipe(DFlashRecipe):
    """The Markov head learns from the true token before each draft, which is the only one that can lead anywhere."""

    successors = SuccessorConfig("vanilla", _RANK)
