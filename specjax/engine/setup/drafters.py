"""From a user's description to a drafter. This is the only place that tells the kinds apart."""

import dataclasses
import functools
import importlib
import re
from pathlib import Path
from typing import Any

from flax import nnx

from specjax.checkpoint.folder import Checkpoint, find_checkpoint
from specjax.decode.drafters.assistant import Assistant
from specjax.decode.drafters.combined import Combined
from specjax.decode.drafters.dflash import DFlash
from specjax.decode.drafters.draft_model import DraftModel
from specjax.decode.drafters.eagle import EAGLE_CHOICES, Eagle
from specjax.decode.drafters.medusa import Medusa
from specjax.decode.drafters.ngram import NGram
from specjax.decode.drafters.sparse import Sparse
from specjax.decode.drafters.suffix import Suffix
from specjax.decode.drafting.drafter import Drafter, Plain
from specjax.decode.drafting.shapes import MAX_BRANCHING, DynamicTree, StaticTree, TreeShape, check_range
from specjax.decode.tree import MAX_DEPTH
from specjax.engine.params.drafter_config import DrafterConfig
from specjax.engine.setup.drafter_placement import DrafterPlacement
from specjax.engine.setup.weights import snapshot
from specjax.errors import DrafterError
from specjax.model.config import ModelConfig
from specjax.model.draft.assistant import AssistantNetwork
from specjax.model.draft.assistant_loader import assistant_layout
from specjax.model.draft.dflash import DFlashNetwork
from specjax.model.draft.dflash_loader import dflash_layout
from specjax.model.draft.eagle import EagleHead
from specjax.model.draft.eagle_loader import load_eagle
from specjax.model.draft.medusa import MedusaHeads
from specjax.model.draft.medusa_loader import medusa_layout
from specjax.model.draft.mtp import MtpHead, mtp_layout, mtp_plan
from specjax.model.encoder_decoder import check_drafts_for
from specjax.model.loading.config import read_config
from specjax.model.loading.kinds import head_kind, load_model
from specjax.model.loading.screening import check_head_fits, is_language_model, screen
from specjax.model.parallel.placement import map_blocks
from specjax.model.quantize import quantize
from specjax.model.streaming import streamed_bytes
from specjax.model.target import Target
from specjax.paths import expand
from specjax.text.tokenizer import Tokenizer, check_same_tokens

type DrafterLike = str | Path | nnx.Module | DrafterConfig | Drafter | None

_LOOKUPS = ("ngram", "suffix")
_TRAINED = {
    "eagle3": "EAGLE-3 head",
    "eagle": "EAGLE head",
    "medusa": "set of Medusa heads",
    "dflash": "DFlash drafter",
    "dspark": "DSpark drafter",
    "peagle": "P-EAGLE head",
}
_MOST_PADDING = 1024  # vocabularies that differ by more than this cannot be one tokenizer, padded in two ways


class _Settings:
    """A config's settings, ticked off as they are used, so that none can be ignored."""

    def __init__(self, config: DrafterConfig) -> None:
        values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)[1:]}
        self.unused = {name: value for name, value in values.items() if value is not None}

    def take(self, name: str, default: Any = None) -> Any:
        return self.unused.pop(name, default)

    def given(self, *names: str) -> dict[str, Any]:
        return {name: self.take(name) for name in names if name in self.unused}

    def shape(self, default: TreeShape) -> TreeShape:
        """Any of depth, top_k and tree_size asks for a dynamic tree, which takes the rest from `default`."""
        if (choices := self.take("choices")) is not None:
            return StaticTree(choices)
        if not (given := self.given("depth", "top_k", "tree_size")):
            return default
        size = given.get("tree_size")
        if size is not None:
            check_range("tree_size", size, 2, 2**31)
        depth = given.get("depth", min(default.depth, size - 1) if size else default.depth)
        check_range("depth", depth, 1, MAX_DEPTH)
        top_k = given.get("top_k", 10 if default.branching == 1 and (size or 0) > depth + 1 else default.branching)
        shape = DynamicTree.create(depth, top_k, size)
        return StaticTree.chain(depth) if top_k == 1 else shape


def load_drafter(description: DrafterLike, target: Target) -> Drafter:
    """What `LLM` would make of `drafter=`, for the pure functions. Token tables are not compared, only sizes."""
    drafter = build_drafter(description, target, None)
    return DrafterPlacement(drafter, target, description).place(drafter)


def screen_drafter(spec: DrafterLike, target: ModelConfig, tokenizer: Tokenizer | None) -> None:
    """Refuse a checkpoint that is missing, or that its settings rule out, before the target's weights are fetched."""
    source = spec.source if isinstance(spec, DrafterConfig) else spec
    if source == "mtp":
        mtp_plan(target)
    elif source in ("auto", "none"):
        if isinstance(spec, DrafterConfig) and (unused := _Settings(spec).unused):
            raise DrafterError(f"The drafter {source} takes no settings; name a drafter to set {' or '.join(unused)}")
    elif isinstance(source, str | Path) and source not in (*_LOOKUPS, "self") and not _is_factory(source):
        _find(source, spec.revision if isinstance(spec, DrafterConfig) else None, target, tokenizer)


def build_drafter(
    spec: DrafterLike,
    target: Target,
    tokenizer: Tokenizer | None,
    *,
    checkpoint: Checkpoint | None = None,
    progress: bool = False,
) -> Drafter:
    """`checkpoint` is the target's. Beside a target that is split, the result has yet to be placed."""
    if spec is None:
        return Plain()
    if isinstance(spec, Drafter):
        return spec
    config = spec if isinstance(spec, DrafterConfig) else DrafterConfig(spec)
    source, settings = config.source, _Settings(config)

    drafter: Drafter
    if source == "auto":
        raise DrafterError("auto takes no settings, and is for LLM and the commands, which know the checkpoint")
    if source == "none":
        drafter = Plain()
    elif source in _LOOKUPS:
        drafter = _lookup(str(source), settings, **settings.given("depth"))
    else:
        if source == "self":
            if streamed_bytes(target):
                raise DrafterError("The drafter self reads all the weights, and cannot go with gpu_weights_percent")
            scheme = settings.take("quantization")
            copy = None if scheme is None else map_blocks(functools.partial(quantize, scheme=scheme), target)
            drafter = _language_model(copy, target, settings)
        elif source == "mtp":
            drafter = _around(_load_mtp(checkpoint, target, settings, progress), target, settings)
        elif isinstance(source, str) and _is_factory(source):
            drafter = _from_factory(source, target)
        elif isinstance(source, str | Path):
            drafter = _around(_load(source, target, tokenizer, settings, progress), target, settings)
        else:
            drafter = _around(source, target, settings)
        if (lookup := settings.take("lookup")) is not None:
            drafter = Combined(_lookup(lookup, settings, depth=8), drafter)
        if source != "self":
            settings.take("tensor_parallel_size")  # for `DrafterPlacement`

    if settings.unused:
        kind, unused = type(drafter).__name__, " or ".join(settings.unused)
        raise DrafterError(f"As it is set up, the drafter {kind} has no use for {unused}")
    return drafter


def is_copy_of_target(spec: DrafterLike) -> bool:
    return isinstance(spec, DrafterConfig) and spec.source == "self" and spec.quantization is not None


def recalls_replies(drafter: Drafter) -> bool:
    return isinstance(drafter.lookup if isinstance(drafter, Combined) else drafter, Suffix)


def _lookup(name: str, settings: _Settings, depth: int | None = None) -> Drafter:
    if name not in _LOOKUPS:
        raise DrafterError(f"lookup must be 'ngram' or 'suffix', not {name!r}")
    options = settings.given("min_match", "max_match") | ({} if depth is None else {"length": depth})
    if name == "ngram":
        return NGram(**options)
    if depth is not None:
        check_range("depth", depth, 1, MAX_DEPTH)
        options["nodes"] = 2 * depth
    if (size := settings.take("tree_size")) is not None:
        check_range("tree_size", size, 2, 2**31)
        options = {"length": min(Suffix.length, size // 2)} | options | {"nodes": size}
        # A large tree takes more matches to fill.
        options["matches"] = min(max(Suffix.matches, -(-(size - 1) // options["length"])), MAX_BRANCHING)
    return Suffix(**options)


def _is_factory(source: str | Path) -> bool:
    return isinstance(source, str) and bool(re.fullmatch(r"[\w.]+:\w+", source)) and not Path(source).exists()


def _find(source: str | Path, revision: str | None, target: ModelConfig, tokenizer: Tokenizer | None) -> Checkpoint:
    if isinstance(source, str) and not re.search(r"/|^[.~]", source) and not (source and expand(source).exists()):
        raise _unknown_name(source)
    checkpoint = find_checkpoint(source, revision)
    if checkpoint.on_hub:
        screen(checkpoint)
        if head_kind(checkpoint):
            check_head_fits(checkpoint, target)
        elif is_language_model(checkpoint):
            _check_same_language(checkpoint, target, tokenizer)
    return checkpoint


def _unknown_name(name: str) -> DrafterError:
    kinds = "A drafter is ngram, suffix or self, which need no weights, mtp, auto, none, or a folder or a hub id."
    word = re.sub(r"[-_ ]", "", name.lower())
    kind = next((kind for kind in _TRAINED if word.startswith(kind)), None)
    if kind is None:
        return DrafterError(
            f"There is no drafter or folder called {name!r:.60}. {kinds} Use a smaller model with the target's "
            "tokenizer, or a head that was trained for the target, as `specjax train` does."
        )
    train = kind if kind in ("medusa", "dflash", "dspark") else "eagle3"
    return DrafterError(
        f"{name!r:.60} is a kind of drafter, and each {_TRAINED[kind]} is trained for one model. Give the hub id or "
        f"the folder of one for this model, or make a drafter with `specjax train --kind {train}`. {kinds}"
    )


def _load(
    source: str | Path, target: Target, tokenizer: Tokenizer | None, settings: _Settings, progress: bool
) -> nnx.Module:
    """Whether it fits the target is checked before any weights are read."""
    checkpoint = _find(source, settings.take("revision"), target.config, tokenizer).with_weights()
    match head_kind(checkpoint):
        case "EAGLE":
            return load_eagle(checkpoint, target.config, target.dtype, taps=settings.take("taps"), progress=progress)
        case "Medusa" | "DFlash" as kind:
            layout = (medusa_layout if kind == "Medusa" else dflash_layout)(checkpoint, target.dtype)
            layout.abstract.check_fits(target.config)
            return layout.load(progress=progress)
        case "Gemma 4 assistant":
            check_head_fits(checkpoint, target.config)
            return assistant_layout(checkpoint, target.dtype).load(progress=progress)
    _check_same_language(checkpoint, target.config, tokenizer)
    return load_model(checkpoint, target.dtype, progress=progress)


def _load_mtp(checkpoint: Checkpoint | None, target: Target, settings: _Settings, progress: bool) -> MtpHead:
    mtp_plan(target.config)
    if (source := settings.take("checkpoint")) is not None:
        checkpoint = find_checkpoint(source, settings.take("revision"))
    if checkpoint is None:
        raise DrafterError("A model in memory has no MTP head. Say where it is: DrafterConfig('mtp', checkpoint=...)")
    return mtp_layout(checkpoint.with_weights(), target.config, target.dtype).load(progress=progress)


def _check_same_language(checkpoint: Checkpoint, target: ModelConfig, tokenizer: Tokenizer | None) -> None:
    if tokenizer and (theirs := Tokenizer.from_folder(checkpoint.folder)):
        check_same_tokens(tokenizer, theirs)
    config = read_config(checkpoint)
    check_drafts_for(config, target)
    _check_vocabulary(config.vocab_size, target)


def _around(network: object, target: Target, settings: _Settings) -> Drafter:
    if isinstance(network, nnx.Module):
        network = snapshot(network, target.dtype)
        network = quantize(network, scheme) if (scheme := settings.take("quantization")) is not None else network
    match network:
        case Target() as model:
            _check_vocabulary(model.config.vocab_size, target.config)
            return _language_model(_within_window(model, target), target, settings)
        case MtpHead() as head:
            head.config.check_fits(target.config)
            return Eagle(settings.shape(StaticTree.chain(3)), head, settings.take("window"))
        case EagleHead() as head:
            default = DynamicTree(depth=8, top_k=10, size=32) if head.config.version == 3 else StaticTree(EAGLE_CHOICES)
            return Eagle(settings.shape(default), head, settings.take("window", head.config.trained_length))
        case AssistantNetwork() as assistant:
            assistant.config.sources(target.config)  # for its refusals
            return Assistant(settings.shape(StaticTree.chain(4)), assistant)
        case MedusaHeads() as heads:
            return Medusa(settings.shape(Medusa.create(heads).shape), heads)
        case DFlashNetwork() as block:
            return DFlash(settings.shape(DFlash.create(block).shape), block)
    raise DrafterError(f"A drafter is a name, a hub id, a folder or a network, not {type(network).__name__}")


def _within_window(model: Target, target: Target) -> Target:
    """A drafter that looked further back than its target would only keep pages from being freed."""
    if (horizon := target.config.horizon) is None:
        return model
    own = model.config.windows or (None,) * model.config.num_layers
    return model.configured(windows=tuple(min(window or horizon, horizon) for window in own), sinks=target.config.sinks)


def _language_model(model: Target | None, target: Target, settings: _Settings) -> Drafter:
    shape, sparse = settings.shape(StaticTree.chain(4)), settings.given("budget", "sinks", "selection")
    if model is not None and not sparse:
        return DraftModel(shape, model)
    horizon, sinks = target.config.horizon, target.config.sinks
    if horizon and not sparse and horizon + sinks < Sparse.budget:  # to see more than the target is to disagree with it
        sparse = {"budget": max(horizon - 1 + sinks, sinks + 2), "sinks": sinks}
    return Sparse(shape, model, **sparse)


def _from_factory(path: str, target: Target) -> Drafter:
    module, name = path.split(":")
    try:
        factory = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise DrafterError(f"Cannot import the drafter {path}: {error}") from error
    if not isinstance(drafter := factory(target), Drafter):
        raise DrafterError(f"{path} returned {type(drafter).__name__}, and not a specjax.decode.Drafter")
    return drafter


def _check_vocabulary(size: int, target: ModelConfig) -> None:
    if abs(size - target.vocab_size) > _MOST_PADDING:
        raise DrafterError(
            f"The drafter has a vocabulary of {size} tokens and the target one of {target.vocab_size}. "
            "Use a drafter with the target's tokenizer, or 'ngram'."
        )
