"""Speculative decoding as pure functions. The names here are the public ones; see docs/jax.md."""

from specjax.decode.accept import Rejection, SharedNoise, Simulated, Threshold, Typical
from specjax.decode.check import check_drafter
from specjax.decode.drafter import Chunk, Context, Drafter, InPlace, Memory
from specjax.decode.drafters.dflash import DFlash
from specjax.decode.drafters.draft_model import DraftModel
from specjax.decode.drafters.eagle import Eagle
from specjax.decode.drafters.hybrid import Hybrid
from specjax.decode.drafters.medusa import Medusa
from specjax.decode.drafters.ngram import NGram
from specjax.decode.drafters.sparse import Sparse
from specjax.decode.drafters.suffix import Suffix
from specjax.decode.generation import Generation, create_pools, generate, jit_generate
from specjax.decode.loop import COMPILER_OPTIONS
from specjax.decode.rows import Status
from specjax.decode.sampling import Sampling
from specjax.decode.shapes import DynamicTree, StaticTree
from specjax.decode.stepper import pad_prompts, step_rounds
from specjax.decode.tree import Tree
from specjax.pytree import static

__all__ = [
    "COMPILER_OPTIONS",
    "Chunk",
    "Context",
    "DFlash",
    "DraftModel",
    "Drafter",
    "DynamicTree",
    "Eagle",
    "Generation",
    "Hybrid",
    "InPlace",
    "Medusa",
    "Memory",
    "NGram",
    "Rejection",
    "Sampling",
    "SharedNoise",
    "Simulated",
    "Sparse",
    "StaticTree",
    "Status",
    "Suffix",
    "Threshold",
    "Tree",
    "Typical",
    "check_drafter",
    "create_pools",
    "generate",
    "jit_generate",
    "pad_prompts",
    "static",
    "step_rounds",
]
