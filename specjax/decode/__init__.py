"""Speculative decoding as pure functions. The names here are the public ones; see docs/guide/jax.md."""

from specjax.decode.controls.custom import Seen
from specjax.decode.drafters.draft_model import DraftModel
from specjax.decode.drafters.ngram import NGram
from specjax.decode.drafting.check import check_drafter
from specjax.decode.drafting.drafter import Chunk, Context, Drafter, InPlace, Memory
from specjax.decode.drafting.shapes import DynamicTree, StaticTree
from specjax.decode.generation import Generation, create_pools, generate, jit_generate
from specjax.decode.loop import COMPILER_OPTIONS
from specjax.decode.rows import Status
from specjax.decode.sampling.accept import Rejection, SharedNoise, Simulated, Threshold, Typical
from specjax.decode.sampling.sampler import Sampling
from specjax.decode.state import Pools
from specjax.decode.stepper import pad_prompts, step_rounds
from specjax.decode.tree import Tree
from specjax.pytree import static

__all__ = [
    "COMPILER_OPTIONS",
    "Chunk",
    "Context",
    "DraftModel",
    "Drafter",
    "DynamicTree",
    "Generation",
    "InPlace",
    "Memory",
    "NGram",
    "Pools",
    "Rejection",
    "Sampling",
    "Seen",
    "SharedNoise",
    "Simulated",
    "StaticTree",
    "Status",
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
