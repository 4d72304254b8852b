"""The names, commands and routes that the docs show, a fact to a line.

`python -m tests.surface` adds new ones to the snapshot.
"""

import asyncio
import dataclasses
import enum
import functools
import inspect
from pathlib import Path

import typer

import specjax
from specjax import decode, model
from specjax.cli import app
from specjax.decode.drafting.check import DrafterReport
from specjax.decode.drafting.guide import Guide
from specjax.decode.round import RoundInfo
from specjax.decode.rows import Rows
from specjax.decode.sampling.logprobs import Logprobs
from specjax.engine.check_model import ModelReport
from specjax.model.weight_map import WeightMap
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
    "specjax.check_model()": (ModelReport, ["errors", "skipped"]),
    "specjax.model.STANDARD_WEIGHTS": (WeightMap, ["with_block"]),
    "specjax.decode.Context.guide": (Guide, ["__call__", "root_states", "step"]),
    "specjax.decode.Context.rows": (Rows, ["tokens", "lengths", "newest"]),
    "specjax.decode.Generation.logprobs": (Logprobs, ["chosen", "top_ids", "top"]),
    "specjax.decode.check_drafter()": (DrafterReport, [field.name for field in dataclasses.fields(DrafterReport)]),
    "specjax.decode.step_rounds()": (RoundInfo, ["drafts", "emitted"]),
}
# Users never call these classes, so a new field breaks nobody.
_GIVEN = {
    *("Beam", "Delta", "Job", "Metrics", "Result", "Segment", "Stats", "TokenLogprob", "Transcription"),
    *("Chunk", "Context", "Generation", "Pools", "Sampling", "Seen"),
    *("Target", "Transformer"),
}
# Of these classes the docs show the fields and no method.
_FIELDS_ONLY = {
    *("BeamSearchParams", "DrafterConfig", "LlamaConfig", "SamplingParams", "ServerSettings"),
    *("DraftModel", "DynamicTree", "Rejection", "SharedNoise", "Simulated", "StaticTree", "Threshold", "Typical"),
}
# Of these they show only the members that are listed. Of any other class, they show all.
_ONLY = {
    **{name: [] for name in ("Llama", "NGram", "Pools", "Target")},
    **{name: [] for name in ("Attention", "Block", "Linear", "MLP", "Part", "SandwichBlock")},
    "Context": ["active", "cache", "guide", "noisy", "rows", "target"],
    "ModelConfig": ["create_norm", "for_context", "rope_of"],
    "Sampling": ["create"],
    "Status": ["BAD_PROMPT", "LENGTH", "NON_FINITE", "OUT_OF_PAGES", "STOP"],
    "Transformer": ["configured", "create_block", "presets", "read_config", "text_settings", "weight_map"],
    "Tree": ["chain", "live", "max_depth", "parents", "tokens"],
}
_MEMBERS_NOT_SHOWN = {
    *(
        "specjax.LLM.backend",
        "specjax.LLM.transcribe_windows",
        "specjax.LLM.max_model_len",
        "specjax.LlamaConfig.kv_dtype",
    ),
    *("specjax.decode.DraftModel.model", "specjax.decode.DraftModel.shape"),
}
_ARGUMENTS_NOT_SHOWN = {
    "specjax.LLM.tokenizer.encode": ["add_special_tokens", "limit"],
    "specjax.LlamaConfig": ["kv_dtype"],
    "specjax.decode.Context.guide.__call__": ["token_ids"],
    "specjax.decode.Context.noisy": ["token_ids"],
    "specjax.decode.NGram": ["length", "min_match", "max_match"],
    "specjax.decode.Tree": ["is_chain", "drawn_from"],
    "specjax.decode.Tree.chain": ["count"],
    "specjax.decode.check_drafter": ["max_tokens"],
    "specjax.decode.create_pools": ["page_size"],
    "specjax.decode.pad_prompts": ["width"],
    "specjax.decode.step_rounds": ["sampling"],
    "specjax.model.Attention": ["inputs"],
    "specjax.model.ModelConfig": ["kv_dtype"],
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
        if each.default is not each.empty and each.name not in _ARGUMENTS_NOT_SHOWN.get(name, ()):
            where = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {place},"
            yield f"{name}: {where} {each.name}={_default(each.default)}"


def _default(value):
    if value is dataclasses.MISSING:
        return "MISSING"
    return value.__name__ if isinstance(value, type) else repr(value)


def _names():
    modules = (specjax, decode, model)
    named = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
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
        yield from (f"{name}.{member} = {kind[member].value!r}" for member in _ONLY[kind.__name__])
        return
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__bases__)
    elif kind.__name__ not in _GIVEN:
        yield from signature(name, kind.__init__)
    own = [member for base in kind.__mro__ if base.__module__.startswith("specjax") for member in vars(base)]
    public = [member for member in own if not member.startswith("_") and member != "replace"]
    shown = _fields(kind) if kind.__name__ in _FIELDS_ONLY else _ONLY.get(kind.__name__, _fields(kind) + public)
    if kind.__name__ in _GIVEN and not shown:
        yield name
    yield from _members(name, kind, [member for member in shown if f"{name}.{member}" not in _MEMBERS_NOT_SHOWN])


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
    routes = [route for route in api.app.router.routes() if route.method != "HEAD"]  # aiohttp adds one to each GET
    return [f"HTTP {route.method} {route.resource.canonical}" for route in routes]


if __name__ == "__main__":
    SNAPSHOT.touch()
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(saved() | current())))
