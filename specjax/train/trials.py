"""Decoding held-out prompts with a new drafter."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.stages import Lowered

from specjax.decode import jit_generate, pad_prompts
from specjax.engine.setup.drafters import load_drafter
from specjax.model.target import Target
from specjax.train.data.examples import Example
from specjax.train.recipes.recipe import RANKS, Recipe, Tally

_NODES_PER_TOKEN = 16  # a tree of 32 nodes, of which about 2 are kept


@dataclasses.dataclass(frozen=True)
class Trials:
    """A conversation is answered from its first prompt, and plain text continued from its start."""

    target: Target
    examples: Sequence[Example]
    max_tokens: int
    stops: Sequence[int]

    @property
    def nodes(self) -> int:
        """About how many the target will verify."""
        return len(self.examples) * self.max_tokens * _NODES_PER_TOKEN

    def decode(self, drafter: Path) -> tuple[int, int]:
        """Tokens and rounds."""
        out = jit_generate(self.target, **self._arguments(drafter))
        lengths, rounds = jax.device_get((out.lengths, out.counts.rounds))
        return int(lengths.sum()), int(rounds.sum())

    def lower(self, recipe: Recipe, network: Any, scratch: Path) -> Lowered:
        """The program of `decode`, from a blank drafter with the shapes of `network`."""
        blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), network)
        nothing: Any = np.zeros((recipe.depth, RANKS))
        try:
            recipe.export(blank, Tally(nothing[:, 0], nothing[:, 0], nothing), scratch)
            return jit_generate.lower(self.target, **self._arguments(scratch))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _arguments(self, drafter: Path) -> dict[str, Any]:
        prompts, lengths = pad_prompts([self._prompt(example) for example in self.examples])
        return {
            "prompts": prompts,
            "prompt_lengths": lengths,
            "max_tokens": self.max_tokens,
            "drafter": load_drafter(drafter, self.target),
            "stop_tokens": np.array(self.stops, np.int32),
        }

    def _prompt(self, example: Example) -> list[int]:
        start = int(example.taught.argmax())
        return example.tokens[: start if start > 1 else self.max_tokens][-3 * self.max_tokens :].tolist()
