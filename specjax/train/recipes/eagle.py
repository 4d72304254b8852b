"""Training an EAGLE-3 head: it drafts several steps from every slot, each from its own last output."""

from pathlib import Path

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.model.config import ModelConfig
from specjax.model.draft.eagle import Eagle3Head, EagleConfig, standard_taps, trainable_layers
from specjax.model.draft.eagle_loader import eagle_names
from specjax.model.draft.export import export_eagle3
from specjax.model.target import FINAL_STATE
from specjax.model.weight_map import Names
from specjax.train.data.batches import Batch
from specjax.train.data.teacher import States
from specjax.train.recipes.attention import Unrolled
from specjax.train.recipes.recipe import Guess, Recipe, Tally, cast
from specjax.train.recipes.scales import Scales, unit_scales
from specjax.train.settings import Plan

_VALUE_WIDTH = 1024
_SHARPNESS = 1.3  # the size of a new head's queries and keys


class ScaledHead(nnx.Module):
    """A head that reads the target's states at unit size."""

    def __init__(self, head: Eagle3Head, scales: Float[Array, "taps H"]) -> None:
        self.head, self.scales = head, Scales(scales)

    def folded(self) -> Eagle3Head:
        """The head that does the same with the states as they are."""
        head = nnx.clone(self.head)
        assert head.fc is not None
        head.fc.weight.set_value(head.fc.weight[...] * self.scales[...].reshape(-1))
        return head


class Eagle3Recipe(Recipe[ScaledHead]):
    # The output stays the target's own, so tokens that are rare in the data are drafted as well as the target can.
    trained = nnx.All(nnx.Param, lambda path, _: path[-3:] != ("head", "head", "weight"))

    @staticmethod
    def taps(target: ModelConfig) -> tuple[int, ...]:
        low, middle, high = standard_taps(target.num_layers)
        read = (low, middle, high) if low < middle < high else sorted({0, middle, target.num_layers})
        return (*read, FINAL_STATE)

    def create(self, plan: Plan, key: Array, batch: Batch, states: States) -> ScaledHead:
        head = Eagle3Head(self._config(plan), jnp.float32, nnx.Rngs(key))
        assert head.head is not None and head.norm is not None and head.fc is not None
        # Whatever noise a head starts with, a short run has to spend its steps on erasing.
        for linear, scale in ((head.fc, 0.1), (head.first.attention.out, 0.0), (head.first.mlp.down, 0.0)):
            linear.weight.set_value(scale * linear.weight[...])
        head.head.weight.set_value(self.output_rows().astype(jnp.float32))
        head.norm.weight.set_value(self.target.norm.scale / 2)  # it is less sure
        if head.offsets is not None:
            head.offsets.set_value(self.token_ids - jnp.arange(len(self.token_ids)))
        _attend_to_own_token(head)
        return ScaledHead(head, unit_scales(batch, states))

    def guess(self, network: ScaledHead, tokens: Int[Array, "B T"], states: States) -> list[Guess]:
        head, cache, each = network.head, Unrolled(), []
        assert head.norm is not None and head.head is not None
        own = head.project(states[:, :, :-1] * network.scales[...], cache.backend)
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        for depth in range(self.depth):
            # Tokens that wrap around reach only slots past the end, which no loss counts and no earlier slot sees.
            own, cache = head(self.target, own, jnp.roll(tokens, -depth - 1, axis=1), positions + depth, cache)
            final = head.norm(own)
            each.append(Guess(final @ head.head.weight[...].T, final))
        return each

    def export(self, network: ScaledHead, held_out: Tally, folder: Path) -> None:
        export_eagle3(cast(network.folded(), self.target.dtype), folder)

    def tensor_names(self, network: ScaledHead) -> Names:
        names = {f"head.{path}": parts for path, parts in eagle_names(network.head.config).items()}
        return names | {"scales": ("state_scales",)}

    def _config(self, plan: Plan) -> EagleConfig:
        target = self.target.config
        # A token reaches the head's state only through the values, so a small model gets more of them than it has.
        counts = [n for n in range(target.num_kv_heads, target.num_heads + 1) if target.num_heads % n == 0]
        kv_heads = next((n for n in counts if n * target.head_dim >= _VALUE_WIDTH), target.num_heads)
        return EagleConfig(
            version=3,
            layers=trainable_layers(target, kv_heads, plan.max_length),
            target_hidden_size=target.hidden_size,
            taps=self.taps(target)[:-1],
            draft_vocab_size=len(self.token_ids),
            final_norm=True,
        )


def _attend_to_own_token(head: Eagle3Head) -> None:
    """Start each query as a copy of its key. A slot then matches itself best, and sees its token from the start."""
    attention = head.first.attention
    weight = attention.qkv.weight[...].reshape(-1, attention.head_dim, attention.qkv.weight.shape[1])
    weight = _SHARPNESS * weight / (weight.std() * weight.shape[-1] ** 0.5)
    keys = weight[attention.heads : attention.heads + attention.kv_heads]
    weight = weight.at[: attention.heads].set(jnp.repeat(keys, attention.heads // attention.kv_heads, axis=0))
    attention.qkv.weight.set_value(weight.reshape(attention.qkv.weight.shape))
