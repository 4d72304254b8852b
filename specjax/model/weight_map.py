"""Where a checkpoint keeps each weight of a model."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoint.tensor import Tensor
from specjax.errors import CheckpointError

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
            "norm.bias": (f"{root.model}.{root.norm}.bias",),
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

    def modules(self, path: str) -> list[str]:
        """The stored modules that the `Linear` at this path joins, from the root on; none outside the layers."""
        if not path.startswith("layers."):
            return []
        _, index, module = path.split(".", 2)
        return [f"layers.{index}.{name}" for name in self.block[module]]

    def completed(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        """Stored tensors or arrays, with each that `names` lists under that name."""
        return tensors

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListedWeights(WeightMap):
    """For a model that is more than a list of equal blocks. It lists every variable, and has one root."""

    block: Names = dataclasses.field(default_factory=dict)
    listed: Names
    prefix: str = ""  # which a checkpoint of the model without its head leaves out
    embedding_names: tuple[str, ...] = ()  # that a checkpoint may have for the table, beside the root's or in its place
    zero_biases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # see `with_zero_biases`
    unused_biases: tuple[str, ...] = ()  # which must be zero

    def names(
        self, num_layers: int, root: Root = USUAL_ROOT, tensors: Collection[str] = ()
    ) -> dict[str, tuple[str, ...]]:
        return {"embedding.weight": (root.embedding_weight,), "head.weight": (root.head_weight,), **self.listed}

    def modules(self, path: str) -> list[str]:
        return [name.removesuffix(".weight") for name in self.listed.get(f"{path}.weight", ())]

    def completed(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        root = self.roots[0]
        has_prefix = any(name.startswith(self.prefix) for name in tensors)
        found = {name if has_prefix else self.prefix + name: tensor for name, tensor in tensors.items()}
        for name in self.embedding_names:
            if name in found:
                found.setdefault(root.embedding_weight, found.pop(name))
        for name in self.unused_biases:
            bias = found.pop(name, np.zeros(0))
            if (bias.read() if isinstance(bias, Tensor) else bias).any():
                raise CheckpointError(f"{name} must be zero, as a bias on the logits is not supported")
        return with_zero_biases(found, self.zero_biases)


def with_zero_biases(tensors: Mapping[str, Any], missing: Mapping[str, str]) -> dict[str, Any]:
    """A fused layer has a bias for each part. `missing` leads from one that is not stored to one of its shape."""

    def zeros_like(like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like * 0
        return Tensor(like.shape, like.dtype, np.zeros(like.shape, like.dtype).__getitem__)

    return {name: zeros_like(tensors[like]) for name, like in missing.items() if like in tensors} | dict(tensors)
