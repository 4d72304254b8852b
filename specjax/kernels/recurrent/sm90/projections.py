"""From a row's projections to the steps of its recurrence: the convolution, the scaling of keys, and the gates.

Each job goes through a run of tokens, and hands its results for each to a function. A token past the live ones gets a
step that changes nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.experimental.pallas as pl
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.recurrent.sm90.lines import dot, either, exp, inverse_root, load_line, load_wide, settled, silu
from specjax.kernels.recurrent.tokens import LENGTH_EPS
from specjax.kernels.sm90 import Ref, store_anyhow

type Line = Float[Array, " n"]
type Finish = Callable[..., None]  # takes a token's index, and then its results


class Projections:
    def __init__(
        self,
        tokens: Any,
        saved: Ref,
        layer: Ref,
        rows: Any,
        row: Array,
        run: tuple[Array | int, Array | None] = (0, None),
        sources: Ref | None = None,
    ) -> None:
        """`tokens` and `rows` hold references. A `run` has its first token, and its end if it has more than one."""
        self.tokens = tokens
        self.spec = tokens.spec
        self.row = row
        self.count = tokens.channels.whole.shape[1]
        self.first, self.stop = run
        self.live = rows.live[row]
        self.prefix = rows.prefix[row]
        self.saved = saved.at[layer[0], jnp.clip(rows.slots[row], 0, saved.shape[1] - 1)]
        before = self.spec.kernel_size - 1
        self.earlier = [
            self.first + tap - before if sources is None else sources[row, self.first, tap] for tap in range(before)
        ]

    def key_channels(self, head: Array) -> list[pl.Slice]:
        """Those of a key head's query, and of its key."""
        size = self.spec.key_dim
        return [pl.Slice(start + head * size, size) for start in (self.tokens.starts.queries, self.tokens.starts.keys)]

    def value_channels(self, start: Array, size: int) -> pl.Slice:
        return pl.Slice(self.tokens.starts.values + start, size)

    def queries_and_keys(self, head: Array, finish: Finish) -> None:
        """The results are a query, a key, and their product."""
        size = self.spec.key_dim

        def scaled(token: Array, query: Line, key: Line) -> None:
            if self.tokens.is_delta:
                query = query * inverse_root(dot(query, query), query, size, size * LENGTH_EPS)
                key = key * inverse_root(dot(key, key), key, 1, LENGTH_EPS)
            finish(token, query, key, dot(query, key))

        self.convolve(self.key_channels(head), scaled)

    def numbers(self, finish: Finish) -> None:
        """The results are every head's decay, and the factor of its update."""
        tokens = self.tokens
        heads = pl.Slice(0, self.spec.heads)
        rates = exp(load_wide(tokens.log_rates))
        step_bias = load_wide(tokens.step_bias)

        def one(token: Array, _: None) -> None:
            raw = self._load(tokens.step_sizes, token, heads).astype(jnp.float32) + step_bias
            step_sizes = jnp.maximum(raw, 0) + settled(math.log(2) * jnp.log2(1 + exp(-jnp.abs(raw))))
            strengths = step_sizes = jnp.minimum(jnp.maximum(step_sizes, tokens.step_limits[0]), tokens.step_limits[1])
            if tokens.is_delta:
                strengths = 1 / (1 + exp(-self._load(tokens.strengths, token, heads).astype(jnp.float32)))
            is_live = token < self.live
            finish(token, either(is_live, exp(-rates * step_sizes), 1), either(is_live, strengths, 0))

        self._over_run(one, None)

    def convolve(self, parts: list[pl.Slice], finish: Finish) -> None:
        """There is a result for each of these parts of the channels."""
        tokens = self.tokens
        taps = [[load_wide(tokens.taps.at[part, tap]) for tap in range(self.spec.kernel_size)] for part in parts]
        biases = [None if tokens.bias is None else load_wide(tokens.bias.at[part]) for part in parts]

        def one(token: Array, earlier: list[list[Line]]) -> list[list[Line]]:
            windows = [[*before, self.inputs(token, part)] for before, part in zip(earlier, parts, strict=True)]
            mixed = [silu(_weighted_sum(*each)) for each in zip(windows, taps, biases, strict=True)]
            finish(token, *(either(token < self.live, x, 0) for x in mixed))
            return [window[1:] for window in windows]

        self._over_run(one, [[self._known(token, part) for token in self.earlier] for part in parts])

    def inputs(self, token: Array | int, part: pl.Slice) -> Line:
        return self._load(self.tokens.channels, token, part)

    def save(self, parts: list[pl.Slice]) -> None:
        """Keep the latest live tokens' inputs. A single one takes the only place in the ring that is not read."""

        def save_one(token: Array | int) -> None:
            for part, x in [(part, self.inputs(token, part)) for part in parts]:
                store_anyhow(self._saved(token, part), x)

        for back in range(1, min(self.count, self.spec.kernel_size) + 1):
            pl.when(back <= self.live)(functools.partial(save_one, self.live - back if self.count > 1 else 0))

    def _over_run(self, step: Callable[[Any, Any], Any], carry: Any) -> None:
        if self.stop is None:
            step(self.first, carry)
        else:
            lax.fori_loop(self.first, self.stop, step, carry)

    def _known(self, token: Array | int, part: pl.Slice) -> Line:
        """The tokens before this pass have negative numbers."""

        def saved() -> Line:
            return load_line(self._saved(token, part))

        x = saved() if self.count == 1 else lax.cond(token < 0, saved, lambda: self.inputs(token, part))
        return either(self.prefix + token >= 0, x, 0)

    def _saved(self, token: Array | int, part: pl.Slice) -> Ref:
        return self.saved.at[lax.rem(self.prefix + token + self.spec.kernel_size, self.spec.kernel_size), part]

    def _load(self, columns: Any, token: Array | int, part: pl.Slice) -> Line:
        token = jnp.minimum(token, self.count - 1)
        return load_line(columns.whole.at[self.row, token, pl.ds(columns.start + part.start, part.size)])


def _weighted_sum(window: list[Line], taps: list[Line], bias: Line | None) -> Line:
    """A product of two 16-bit numbers is exact, however it is then added."""
    first, *others = (x.astype(jnp.float32) * tap for x, tap in zip(window, taps, strict=True))
    total = sum(others, first)
    return total if bias is None else total + bias
