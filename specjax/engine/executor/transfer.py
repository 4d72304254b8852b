"""What passes between host and device, in few arrays: each transfer costs a GPU's host about 0.1 ms."""

from jaxtyping import Array, Bool, Int

from specjax.decode.beam.search import Choices
from specjax.pytree import Struct


class Report(Struct):
    """What a burst did to each of its rows."""

    rows: Int[Array, "n 3"]  # status, tokens emitted, and the drafter's length
    tokens: Int[Array, "n W 4"]  # the id, then `TokenLog.origins`


class SearchReport(Struct):
    """What a burst did to each of its beam searches."""

    choices: Choices
    status: Int[Array, " S"]
    is_waiting: Bool[Array, " S"]  # for the host to say which of these candidates complete a stop string
    candidates: Int[Array, "S W K"]
