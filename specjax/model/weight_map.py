"""Where a checkpoint keeps each weight of a model."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

# From a variable's dotted path to the tensors that are stacked along their first axis to make it. A `*` in the
# names stands for each expert's number in turn.
type Names = Mapping[str, tuple[str, ...]]


class Root(NamedTuple):
    """The modules that hold the language model in a checkpoint."""

    model: str
    head: str
    embedding: str = "embed_tokens"
    norm: str = "norm"

    @property
    def embedding_weight(self) -> str:
        return f"{self.model}.{self.embedding}.weight"

    @property
    def head_weight(self) -> str:
        return f"{self.head}.weight"

    @property
    def norm_weight(self) -> str:
        return f"{self.model}.{self.norm}.weight"


USUAL_ROOT = Root("model", "lm_head")


@dataclasses.dataclass(frozen=True)
class WeightMap:
    # From each module or variable of a block to the stored ones that make it. One that a block lacks is passed over.
    block: Names
    roots: tuple[Root, ...] = (USUAL_ROOT,)  # each way in which checkpoints are known to nest the model
    ignored: tuple[str, ...] = ()  # how the names of tensors start that belong to no language model
    spellings: tuple[Names, ...] = ()  # other names for entries of `block`, taken where a checkpoint has them
    transposed_experts: bool = False  # whether a tensor that holds all experts is `[E, in, out]`, not `[E, out, in]`

    def root_in(self, tensors: Collection[str]) -> Root:
        return next((root for root in self.roots if root.norm_weight in tensors), self.roots[0])

    def names(
        self, num_layers: int, root: Root = USUAL_ROOT, tensors: Collection[str] = ()
    ) -> dict[str, tuple[str, ...]]:
        """In the spelling that `tensors` have."""
        names: dict[str, tuple[str, ...]] = {
            "embedding.weight": (root.embedding_weight,),
            "norm.weight": (root.norm_weight,),
            "head.weight": (root.head_weight,),
        }
        for index in range(num_layers):
            names |= self.block_names(f"layers.{index}.", f"{root.model}.layers.{index}.", tensors)
        return names

    def block_names(self, path: str, prefix: str, tensors: Collection[str] = ()) -> dict[str, tuple[str, ...]]:
        """For a block at `path` in a module, stored under `prefix`. Both end with a dot."""
        names = in_full(self.block, path, prefix)
        for spelling in self.spellings:
            for variable, sources in in_full(spelling, path, prefix).items():
                if sources[0].replace("*", "0") in tensors:
                    names[variable] = sources
        return names

    def with_block(self, changes: Names, *spellings: Names) -> "WeightMap":
        return dataclasses.replace(self, block={**self.block, **changes}, spellings=self.spellings + spellings)


def in_full(block: Names, path: str, prefix: str) -> dict[str, tuple[str, ...]]:
    return {
        f"{path}{module}{leaf}": tuple(f"{prefix}{source}{leaf}" for source in sources)
        for module, sources in block.items()
        for leaf in ("", ".weight", ".bias")
    }


# The names that most of transformers' models use.
STANDARD_WEIGHTS = WeightMap(
    {
        "norm": ("input_layernorm",),
        "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.out": ("self_attn.o_proj",),
        "attention.q_norm": ("self_attn.q_norm",),
        "attention.k_norm": ("self_attn.k_norm",),
        "mlp.norm": ("post_attention_layernorm",),
        "mlp.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.down": ("mlp.down_proj",),
    }
)

# A `MixtureOfExperts` as most checkpoints have it, and then as transformers holds it in memory.
EXPERT_WEIGHTS = STANDARD_WEIGHTS.with_block(
    {
        "mlp.router.linear": ("mlp.gate",),
        "mlp.experts.up": ("mlp.experts.*.gate_proj", "mlp.experts.*.up_proj"),
        "mlp.experts.down": ("mlp.experts.*.down_proj",),
    },
    {
        "mlp.experts.up.weight": ("mlp.experts.gate_up_proj",),
        "mlp.experts.down.weight": ("mlp.experts.down_proj",),
    },
)
