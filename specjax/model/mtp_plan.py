"""How a family describes the multi-token prediction (MTP) head that its checkpoints may come with."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from specjax.model.config import ModelConfig

PREFIX = "mtp."


class MtpPlan(NamedTuple):
    """The names are those of stored modules, after `PREFIX`. The layers are stored as `layers.0` and so on."""

    layers: ModelConfig  # of a model that has the head's layers and no others. Only the first keeps keys and values
    token_norm: str
    state_norm: str
    join: str
    norm: str


@runtime_checkable
class HasMtp(Protocol):
    @classmethod
    def mtp_plan(cls, config: Any) -> MtpPlan: ...
