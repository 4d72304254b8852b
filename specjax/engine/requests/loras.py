"""Which LoRA adapter is in which slot."""

import dataclasses
import secrets
from collections.abc import Callable, Iterable

from specjax.errors import ConfigError, RequestError


@dataclasses.dataclass(eq=False)
class Adapter:
    """One loading of an adapter. The same name, loaded again, shares no cached prefix with it."""

    slot: int
    salt: bytes = dataclasses.field(default_factory=lambda: secrets.token_bytes(16))
    overwritten: bool = False


class Loras:
    """Only the engine's thread adds to it. A dropped adapter keeps its slot until its requests have ended."""

    def __init__(self, slots: int) -> None:
        self._slots: list[Adapter | None] = [None] * slots
        self._named: dict[str, Adapter] = {}

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def find(self, name: str) -> Adapter:
        if (adapter := self._named.get(name)) is None:
            raise RequestError(f"No LoRA adapter is called {name!r:.80}; loaded are: {', '.join(self.names) or 'none'}")
        return adapter

    def check_new(self, name: object) -> None:
        if not self._slots:
            raise ConfigError("There is no room for a LoRA adapter; build the LLM with max_loras")
        if not isinstance(name, str) or not name:
            raise ConfigError(f"An adapter's name must be a string that is not empty, not {name!r}")
        if name in self._named:
            raise ConfigError(f"A LoRA adapter is called {name!r:.80} already; unload it first")

    def add(self, name: str, in_use: Iterable[Adapter | None], write: Callable[[int], None]) -> None:
        self.check_new(name)
        busy = {*list(self._named.values()), *filter(None, in_use)}
        slot = next((slot for slot, adapter in enumerate(self._slots) if adapter not in busy), None)
        if slot is None:
            raise ConfigError(
                f"All {len(self._slots)} slots for LoRA adapters are taken; unload one and let its requests end, "
                "or raise max_loras"
            )
        if old := self._slots[slot]:
            old.overwritten = True
        write(slot)
        self._named[name] = self._slots[slot] = Adapter(slot)

    def drop(self, name: str) -> None:
        self.find(name)
        del self._named[name]
