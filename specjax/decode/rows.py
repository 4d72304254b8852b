"""The sequences of a batch: their tokens, their settings, and when they stop."""

import enum
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.controls.history import History
from specjax.decode.controls.pipeline import Controls
from specjax.decode.sampling.sampler import Sampling
from specjax.decode.tree import MAX_DEPTH, Path, Tree
from specjax.kernels.gather import take
from specjax.model.row_media import RowMedia
from specjax.pytree import Struct


class Status(enum.IntEnum):
    EMPTY = 0
    PREFILLING = 1
    RUNNING = 2
    OUT_OF_PAGES = 3  # the row is intact, and can resume
    STOP = 4
    LENGTH = 5
    NON_FINITE = 6
    BAD_PROMPT = 7  # empty, longer than the context, or with an id outside the vocabulary


class Counts(Struct):
    """They share one array, which a round updates with one kernel."""

    table: Int[Array, "B 3*MAX_DEPTH+4"]

    @classmethod
    def zeros(cls, batch: int) -> Self:
        return cls(jnp.zeros((batch, 3 * MAX_DEPTH + 4), jnp.int32))

    @property
    def rounds(self) -> Int[Array, " B"]:
        return self.table[..., 0]

    @property
    def drafted(self) -> Int[Array, " B"]:
        return self.table[..., 1]

    @property
    def accepted(self) -> Int[Array, " B"]:
        return self.table[..., 2]

    @property
    def offered_by_depth(self) -> Int[Array, "B MAX_DEPTH"]:
        """Entry d counts the rounds that had a draft at depth d + 1."""
        return self.table[..., 3 : 3 + MAX_DEPTH]

    @property
    def accepted_by_depth(self) -> Int[Array, "B MAX_DEPTH"]:
        return self.table[..., 3 + MAX_DEPTH : 3 + 2 * MAX_DEPTH]

    @property
    def run_lengths(self) -> Int[Array, "B MAX_DEPTH+1"]:
        """Entry n counts the rounds that emitted n + 1 tokens."""
        return self.table[..., 3 + 2 * MAX_DEPTH :]

    def after(self, ran: Bool[Array, " B"], tree: Tree, accepted: Int[Array, " B"], emitted: Int[Array, " B"]) -> Self:
        depth = jnp.arange(MAX_DEPTH)
        gains = [
            jnp.stack([ran, ran * (tree.live - 1), accepted], axis=1),
            depth < (ran * tree.height())[:, None],
            depth < accepted[:, None],
            jnp.arange(MAX_DEPTH + 1) == emitted[:, None] - 1,
        ]
        return self.replace(table=self.table + jnp.concatenate(gains, axis=1, dtype=jnp.int32))


class DraftSettings(Struct):
    """What each row asks of its drafts, within the engine's."""

    most_drafts: Int[Array, " B"]
    # A static tree. Each path is the ranks among siblings from a node upwards, and then -1. A row with none is all -1.
    choices: Int[Array, "B N-1 depth+1"]
    thresholds: Float[Array, "B 2"]  # in place of a lossy rule's two, where they are above 0

    @property
    def has_choices(self) -> Bool[Array, " B"]:
        return self.choices[:, 0, 0] >= 0


class Rows(Struct):
    tokens: Int[Array, "B T"]  # the prompt, then the output
    lengths: Int[Array, " B"]
    prompt_lengths: Int[Array, " B"]
    limits: Int[Array, " B"]  # the length at which a row ends, at most T
    stop_tokens: Int[Array, "B E"]  # padded with -1
    sampling: Sampling
    controls: Controls | None
    speculate: Bool[Array, " B"]  # a row that does not keeps only the root of each tree
    priorities: Int[Array, " B"]  # when pages run short, the lowest is served first
    status: Int[Array, " B"]
    cached: Int[Array, " B"]  # tokens in the target's cache: between rounds, all but the newest
    drafter_cached: Int[Array, " B"]  # tokens handed to the drafter, which falls behind while speculation is paused
    counts: Counts
    adapter: Int[Array, " B"] | None = None  # the slot of its LoRA adapter
    predicted_from: Int[Array, " B"] | None = None  # `tokens` holds a prediction from here to its end
    recalled_from: Int[Array, " B"] | None = None  # and earlier replies from here up to that
    draft_settings: DraftSettings | None = None
    media: RowMedia | None = None

    @classmethod
    def create(
        cls,
        tokens: Int[Array, "B T"],
        lengths: Int[Array, " B"],
        limits: Int[Array, " B"],
        stop_tokens: Int[Array, "B E"],
        sampling: Sampling,
        priorities: Int[Array, " B"],
        speculate: Bool[Array, " B"] | bool = True,
        controls: Controls | None = None,
        prompt_lengths: Int[Array, " B"] | None = None,
        adapter: Int[Array, " B"] | None = None,
        predicted_from: Int[Array, " B"] | None = None,
        recalled_from: Int[Array, " B"] | None = None,
        draft_settings: DraftSettings | None = None,
        media: RowMedia | None = None,
    ) -> Self:
        """Rows with nothing cached yet. One of length 0 is empty. By default all of their tokens are the prompt."""
        status = jnp.select([lengths == 0, lengths >= limits], [Status.EMPTY, Status.LENGTH], Status.PREFILLING)
        return cls(
            tokens=tokens,
            lengths=lengths,
            prompt_lengths=lengths if prompt_lengths is None else prompt_lengths,
            limits=limits,
            stop_tokens=stop_tokens,
            sampling=sampling,
            controls=controls,
            speculate=jnp.broadcast_to(speculate, lengths.shape),
            priorities=priorities,
            status=status.astype(jnp.int32),
            cached=jnp.zeros_like(lengths),
            drafter_cached=jnp.zeros_like(lengths),
            counts=Counts.zeros(len(lengths)),
            adapter=adapter,
            predicted_from=predicted_from,
            recalled_from=recalled_from,
            draft_settings=draft_settings,
            media=media,
        )

    @property
    def running(self) -> Bool[Array, " B"]:
        return self.status == Status.RUNNING

    @property
    def newest(self) -> Int[Array, " B"]:
        return take(self.tokens, self.lengths - 1)

    @property
    def history(self) -> History:
        return History.at_root(self.tokens, self.lengths, self.prompt_lengths)

    def window(self, start: Int[Array, " B"], width: int) -> Int[Array, "B width"]:
        """The tokens from `start` on. Those past a row's length mean nothing."""
        return take(self.tokens, start[:, None] + jnp.arange(width))

    def trim(self, tree: Tree) -> Tree:
        """Its first nodes, as many as each row allows."""
        live = tree.live if self.draft_settings is None else jnp.minimum(tree.live, 1 + self.draft_settings.most_drafts)
        return tree.replace(live=jnp.where(self.speculate, live, 1))

    def mark(self, which: Bool[Array, " B"], status: Status) -> Self:
        return self.replace(status=jnp.where(which, status.value, self.status))

    def emit(self, tree: Tree, path: Path, finite: Bool[Array, "B D"], stops: Bool[Array, "B D"]) -> tuple[Self, Path]:
        """Append a path to each running row, cut where plain decoding would have ended. Return what was appended."""
        step = jnp.arange(path.tokens.shape[1])

        def first(found: Bool[Array, "B D"]) -> Int[Array, " B"]:
            return jnp.min(jnp.where(found, step, len(step)), axis=1)

        allowed = jnp.minimum(path.length, self.limits - self.lengths)
        stop = first(stops | (path.tokens[..., None] == self.stop_tokens[:, None]).any(axis=-1))
        length = jnp.where(self.running, jnp.minimum(jnp.minimum(allowed, stop + 1), first(~finite)), 0)

        slots = jnp.where(step < length[:, None], self.lengths[:, None] + step, self.tokens.shape[1])
        tokens = self.tokens.at[jnp.arange(len(slots))[:, None], slots].set(path.tokens, mode="drop")
        counts = self.counts.after(self.running, tree, accepted=jnp.minimum(length, path.length - 1), emitted=length)
        rows = self.replace(tokens=tokens, lengths=self.lengths + length, cached=self.cached + length, counts=counts)

        # Later marks win: a stop token in the last place allowed still ends its row with STOP.
        rows = rows.mark(self.running & (length < allowed), Status.NON_FINITE)
        rows = rows.mark(self.running & (rows.lengths == self.limits), Status.LENGTH)
        rows = rows.mark(self.running & (stop < length), Status.STOP)
        return rows, path.replace(length=length)
