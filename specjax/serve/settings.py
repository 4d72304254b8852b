"""What the server can be told. Nothing here imports JAX, so bad arguments are refused at once."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.errors import ConfigError
from specjax.media.urls import UrlReader
from specjax.paths import expand
from specjax.text.parsers import reasoning, tool_formats

_CHOICES = {
    "tool_call_parser": ("auto", *tool_formats.FORMATS, *tool_formats.ALIASES),
    "reasoning_parser": ("auto", "none", *reasoning.FORMATS, *reasoning.ALIASES),
}
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?")
_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(:\d+)?", re.IGNORECASE)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerSettings:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free one
    api_key: str | Sequence[str] | None = dataclasses.field(default=None, repr=False)  # one, or several
    allowed_origins: Sequence[str] = ()  # of the web pages that may use it, or "*" for any
    generation_config: bool = True  # whether chats take their sampling defaults from the checkpoint
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    default_chat_template_kwargs: Mapping[str, Any] | None = None  # a request's own take their place
    log_requests: bool = True  # a line for each, to the logger `specjax.requests`
    allow_lora_updates: bool = False  # whether clients may load adapters, from any folder or hub id
    max_body_bytes: int = 4 * 2**20
    max_media_bytes: int = 32 * 2**20  # by which a body may be larger, if the model takes images or audio
    max_audio_seconds: float = 14_400  # of a recording to transcribe
    allowed_media_domains: Sequence[str] = ()  # the hosts that a chat's URLs may name
    allowed_local_media_path: str | Path | None = None  # the folder that its file URLs may lead into
    max_queue: int = 1024  # requests that are running or waiting
    max_n: int = 128  # choices in one reply
    client_timeout: float = 60  # seconds for a client to send its body, or to make room for more of its reply
    drain_timeout: float = 30

    def __post_init__(self) -> None:
        for name in ("max_body_bytes", "max_media_bytes", "max_audio_seconds", "max_queue", "max_n", "client_timeout"):
            self._require(name, getattr(self, name) > 0, "above 0")
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        is_object = isinstance(self.default_chat_template_kwargs, Mapping | None)
        self._require("default_chat_template_kwargs", is_object, "a JSON object")
        self._require("drain_timeout", self.drain_timeout >= 0, "at least 0")
        self._require("port", 0 <= self.port < 2**16, "from 0 to 65535")
        # An unset shell variable must not open the server to everyone.
        self._require("host", bool(self.host), "an address or a name")
        if self.api_key is not None and not (self.api_keys and all(map(_is_key, self.api_keys))):
            raise ConfigError("--api-key must be one character or more, and a list of keys must not be empty")
        is_list = not isinstance(self.allowed_origins, str) and all(isinstance(o, str) for o in self.allowed_origins)
        self._require("allowed_origins", is_list, "a list of strings")
        like = "origins such as https://example.com or http://localhost:3000, with no path, or *"
        self._require("allowed_origins", all(map(_ORIGIN.fullmatch, self.origins)), like)
        hosts = self.allowed_media_domains
        are_hosts = not isinstance(hosts, str) and all(
            isinstance(each, str) and _HOST.fullmatch(each) for each in hosts
        )
        self._require("allowed_media_domains", are_hosts, "a list of hosts such as example.com or example.com:8080")
        folder = self.allowed_local_media_path
        self._require(
            "allowed_local_media_path", folder is None or (folder != "" and expand(folder).is_dir()), "a folder"
        )

    @property
    def media_urls(self) -> UrlReader:
        folder = self.allowed_local_media_path
        return UrlReader(tuple(self.allowed_media_domains), None if folder is None else expand(folder))

    @property
    def api_keys(self) -> tuple[str, ...]:
        return (self.api_key,) if isinstance(self.api_key, str) else tuple(self.api_key or ())

    @property
    def origins(self) -> frozenset[str]:
        """`allowed_origins`, as browsers spell them."""
        lowered = [origin.lower().removesuffix("/") for origin in self.allowed_origins]
        return frozenset(origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], "")) for origin in lowered)

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ConfigError(f"--{name.replace('_', '-')} must be {expected}, not {getattr(self, name)!r}")


def _is_key(key: object) -> bool:
    return isinstance(key, str) and key != ""
