"""The bytes that a round cannot avoid reading. Over the bandwidth, they give the least time that it can take."""

import functools
from collections.abc import Iterable

import jax

from specjax.cache.recurrent import StatePool
from specjax.cache.spec import attention_specs, shared_sources
from specjax.decode.drafters.assistant import Assistant
from specjax.decode.drafters.combined import Combined
from specjax.decode.drafters.dflash import DFlash, candidate_count
from specjax.decode.drafters.draft_model import DraftModel
from specjax.decode.drafters.eagle import Eagle
from specjax.decode.drafters.medusa import Medusa
from specjax.decode.drafters.sparse import Sparse
from specjax.decode.drafting.drafter import Drafter
from specjax.kernels.recurrent.tokens import RecurrentSpec
from specjax.model.config import ModelConfig
from specjax.model.draft.eagle import Eagle3Head
from specjax.model.layers.experts import expert_bytes
from specjax.model.layers.linear import Embedding, linears
from specjax.model.target import Target
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool
from specjax.pytree import size_of


def round_bytes(target: Target, drafter: Drafter, batch: int, context: float) -> float:
    """Experts are left out, as which of them are read depends on the tokens."""
    return _pass(target, batch, context) + _drafting(target, drafter, batch, context)


def cache_bytes(config: ModelConfig, itemsize: int, tokens: float) -> float:
    return tokens * config.num_layers * 2 * config.num_kv_heads * config.head_dim * itemsize


def _pass(model: Target, batch: int, context: float) -> float:
    tables = [
        linear for _, linear in linears(model) if isinstance(linear, Embedding) and linear is not model.output_head
    ]
    specs = model.cache_specs()
    read = size_of(model) - size_of(tables) - expert_bytes(model)
    for spec in specs:
        if isinstance(spec, RecurrentSpec):
            pool = jax.eval_shape(functools.partial(StatePool.create, spec, 1, batch))
            read += size_of(pool) - size_of(pool.inputs) // spec.kernel_size  # one place in the ring is only written
    return read + _pages(model, [*attention_specs(specs), *shared_sources(specs).values()], batch, context)


def _pages(model: Target, layers: Iterable[int], batch: int, context: float) -> float:
    """Of attending once to each of these layers."""
    specs = attention_specs(model.cache_specs())
    read = 0.0
    for spec in map(specs.__getitem__, layers):
        seen = context if spec.window is None else min(context, spec.window + spec.sinks)
        page = jax.eval_shape(functools.partial(Pool.create, 1, 1, spec.kv_heads, PAGE_SIZE, spec.head_dim, spec.dtype))
        read += batch * seen * size_of(page) / PAGE_SIZE
    return read


def _drafting(target: Target, drafter: Drafter, batch: int, context: float) -> float:
    target_head, itemsize = size_of(target.output_head), target.dtype.itemsize
    match drafter:
        case Combined():
            return _drafting(target, drafter.model, batch, context)
        case DraftModel():
            return drafter.depth * _pass(drafter.model, batch, context)
        case Sparse():
            return drafter.depth * _pass(drafter.model or target, batch, min(context, drafter.budget))
        case Eagle(head=Eagle3Head() as head) if drafter.is_parallel:
            seen = min(filter(None, (context, drafter.window, *head.config.windows)))
            layers = size_of(head) - size_of(head.embedding) - size_of(head.head)
            passes = min(drafter.depth, 2)  # one takes in the accepted path, and one runs the masks
            cache = cache_bytes(head.config.layers, itemsize, batch * seen)
            return passes * (layers + cache) + (size_of(head.head) or target_head)
        case Eagle(head=head):
            once = size_of(head.fc) if isinstance(head, Eagle3Head) else 0
            step = (
                size_of(head)
                - size_of(head.embedding)
                - expert_bytes(head)
                - once
                + (target_head if head.head is None else 0)
            )
            seen = min(filter(None, (context, drafter.window, *head.config.windows)))
            return once + drafter.depth * (step + cache_bytes(head.config.layers, itemsize, batch * seen))
        case Assistant(network=assistant):
            weights: float = size_of(assistant)
            if assistant.config.clusters is not None:  # it reads a few of the head's rows
                weights -= max(map(size_of, jax.tree.leaves(assistant.head)))
            return drafter.depth * (weights + _pages(target, assistant.config.sources(target.config), batch, context))
        case Medusa(heads=heads):
            outputs = size_of(list(heads.outputs)[: drafter.depth]) or target_head
            return size_of(list(heads.heads)[: drafter.depth]) + outputs
        case DFlash(network=network):
            seen = sum(min(context, sight.window or context) for sight in network.config.sights)
            cache = cache_bytes(network.config.layers, itemsize, batch * seen / len(network.config.sights))
            weights = size_of(network) - _unread_codes(drafter, batch)
            return weights + (target_head if network.head is None else 0) + cache
    return 0  # plain decoding and lookups read no more than the rows' tokens


def _unread_codes(drafter: DFlash, batch: int) -> float:
    """Of a head's two codebooks, a round reads the candidates' rows, and next to none for their parents."""
    head, config = drafter.network.successors, drafter.network.config
    if head is None:
        return 0
    share = min(batch * drafter.depth * candidate_count(config) / config.drafted, 1)
    return size_of(head.predecessor_codebook) + (1 - share) * size_of(head.successor_codebook)
