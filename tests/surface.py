"""The public names, commands and routes, a fact to a line. `python -m tests.surface` adds new ones to the snapshot."""

import asyncio
import dataclasses
import enum
import functools
import inspect
from pathlib import Path

import typer

import specjax
from specjax import decode
from specjax.cli import app
from specjax.decode.drafting.check import DrafterReport
from specjax.decode.drafting.guide import Guide
from specjax.decode.round import RoundInfo
from specjax.decode.rows import Rows
from specjax.decode.sampling.logprobs import Logprobs
from specjax.serve.app import Api
from specjax.serve.server import serve
from specjax.serve.settings import ServerSettings
from specjax.text.tokenizer import Tokenizer
from tests.tiny_models import tiny_model
from tests.tiny_tokenizers import byte_level

SNAPSHOT = Path(__file__).parent / "golden" / "surface.txt"

# What the docs reach through a public object, though its class is not exported.
_REACHED = {
    "specjax.LLM.tokenizer": (Tokenizer, ["encode"]),
    "specjax.decode.Context.guide": (Guide, ["__call__", "root_states", "step"]),
    "specjax.decode.Context.rows": (Rows, ["tokens", "lengths", "newest"]),
    "specjax.decode.Generation.logprobs": (Logprobs, ["chosen", "top_ids", "top"]),
    "specjax.decode.check_drafter()": (DrafterReport, [field.name for field in dataclasses.fields(DrafterReport)]),
    "specjax.decode.step_rounds()": (RoundInfo, ["drafts", "emitted"]),
}
# Users never call these classes, so a new field breaks nobody.
_GIVEN = {
    *("Beam", "Delta", "Job", "Metrics", "Result", "Stats", "TokenLogprob"),
    *("Chunk", "Context", "Generation", "Pools", "Sampling", "Seen"),
}
# Beside their fields, these have methods that only the loop calls. Users get the ones that are listed.
_ONLY = {
    **{name: [] for name in ("Rejection", "SharedNoise", "Simulated", "Threshold", "Typical")},
    **{name: [] for name in ("DraftModel", "DynamicTree", "NGram", "Pools", "SamplingParams")},
    "Sampling": ["create"],
    "StaticTree": ["chain"],
    "Tree": ["chain"],
}


def current():
    return {*_names(), *_command("specjax", typer.main.get_command(app)), *asyncio.run(_routes())}


def saved():
    return set(SNAPSHOT.read_text().splitlines())


def signature(name, function):
    """The first line has what every call must give, so a new optional argument adds a line and changes none."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.default is p.empty])
    yield f"{name}{required}"
    for place, each in enumerate(parameters, 1):
        if each.default is not each.empty:
            where = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {place},"
            yield f"{name}: {where} {each.name}={_default(each.default)}"


def _default(value):
    if value is dataclasses.MISSING:
        return "MISSING"
    return value.__name__ if isinstance(value, type) else repr(value)


def _names():
    named = {
        f"{module.__name__}.{name}": getattr(module, name) for module in (specjax, decode) for name in module.__all__
    }
    named |= {f"{each.__module__}.{each.__name__}": each for each in (serve, ServerSettings)}
    for name, value in named.items():
        if isinstance(value, type):
            yield from _class(name, value)
        else:
            yield from signature(name, value) if callable(value) else [name]
    for name, (kind, members) in _REACHED.items():
        yield from _members(name, kind, members)


def _class(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__bases__)
    elif kind.__name__ not in _GIVEN:
        yield from signature(name, kind.__init__)
    own = [member for base in kind.__mro__ if base.__module__.startswith("specjax") for member in vars(base)]
    public = [member for member in own if not member.startswith("_") and member != "replace"]
    yield from _members(name, kind, _fields(kind) + _ONLY.get(kind.__name__, public))


def _fields(kind):
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def _members(name, kind, members):
    for member in members:
        value = None if member in _fields(kind) else getattr(kind, member)
        is_method = inspect.isroutine(value) and not isinstance(value, functools.cached_property)
        yield from signature(f"{name}.{member}", value) if is_method else [f"{name}.{member}"]


def _command(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield " ".join(
        ["$", name, *(each.name.upper() if each.required else f"[{each.name.upper()}]" for each in arguments)]
    )
    for each in command.params:
        if each not in arguments:
            kind = "switch" if each.is_flag else "repeatable" if each.multiple else "one value"
            value = "required" if each.required else f"default {each.default!r}"
            variable = f", or ${each.envvar}" if each.envvar else ""
            yield f"$ {name} {' '.join(each.opts + each.secondary_opts)}: {kind}, {value}{variable}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)


async def _routes():
    llm = specjax.LLM(tiny_model(vocab_size=320), tokenizer=byte_level())
    api = Api(llm, ServerSettings(served_model_name="any"))
    api.gateway.close()
    return [f"HTTP {route.method} {route.resource.canonical}" for route in api.app.router.routes()]


if __name__ == "__main__":
    SNAPSHOT.touch()
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(saved() | current())))
