"""What a request can ask for."""

import dataclasses
import math
import numbers

from specjax.errors import RequestError


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Names and defaults are vLLM's. A seed gives the same text with any drafter or none, and in any batch."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 or -1 keeps every token
    top_p: float = 1.0
    seed: int | None = None  # None draws a fresh one, which the result reports
    max_tokens: int | None = 16  # None runs to the end of the context
    ignore_eos: bool = False
    speculate: bool = True

    def __post_init__(self) -> None:
        self._require("temperature", _is_real(self.temperature) and self.temperature >= 0, "a number of at least 0")
        self._require("top_p", _is_real(self.top_p) and 0 < self.top_p <= 1, "a number above 0 and at most 1")
        self._require("top_k", is_integer(self.top_k) and self.top_k >= -1, "a positive integer, or 0 for no limit")
        if self.seed is not None:
            self._require("seed", is_integer(self.seed) and 0 <= self.seed < 2**64, "an integer from 0 to 2**64 - 1")
        if self.max_tokens is not None:
            self._require(
                "max_tokens", is_integer(self.max_tokens) and self.max_tokens >= 1, "an integer of at least 1"
            )
        for switch in ("ignore_eos", "speculate"):
            self._require(switch, isinstance(getattr(self, switch), bool), "True or False")

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise RequestError(f"{field} must be {expected}, not {getattr(self, field)!r}")


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
