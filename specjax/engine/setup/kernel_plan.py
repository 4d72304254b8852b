"""The kernel that each of a model's operations would take on this device. The model may be abstract."""

import functools
from collections.abc import Iterator
from typing import cast

import jax
from flax import nnx

from specjax.cache.spec import attention_specs
from specjax.kernels.alone import choose_by_token
from specjax.kernels.choice import Backend, Choice, choose_backend, kernels_for
from specjax.kernels.experts.choice import choose_experts, choose_router
from specjax.kernels.matmul.chain import choose_chain
from specjax.kernels.matmul.fused import choose_matmul
from specjax.kernels.recurrent.choice import choose_scan
from specjax.kernels.recurrent.gated_norm import choose_gated_norm
from specjax.model.layers.block import Chains, Layer
from specjax.model.layers.experts import Experts
from specjax.model.layers.linear import linears
from specjax.model.layers.recurrent import Mixer
from specjax.model.layers.router import Router
from specjax.model.target import Target
from specjax.paged_attention.choice import choose_attention, choose_cache_write
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool


def kernel_plan(model: Target, requested: str = "auto") -> dict[str, Choice]:
    """Operations of one kind and shape are listed once."""
    backend = choose_backend(requested, model.dtype)
    plan = dict(_choices(model, kernels_for(requested)))
    return plan if backend.backend != "xla" else dict.fromkeys(plan, backend)


def _chains(model: Target) -> list[Chains | None]:
    return [module.chains() for _, module in nnx.iter_modules(cast(nnx.Module, model)) if isinstance(module, Layer)]


def _choices(model: Target, backend: Backend) -> Iterator[tuple[str, Choice]]:
    for layer, spec in attention_specs(model.cache_specs()).items():
        pool = jax.eval_shape(functools.partial(Pool.create, 1, 1, spec.kv_heads, PAGE_SIZE, spec.head_dim, spec.dtype))
        rotary_dim = model.config.rope_of(layer).rotary_dim(spec.head_dim)
        window = "" if spec.window is None else f", window {spec.window}"
        choice = choose_attention(backend, pool, biased=model.config.has_distance_bias)
        yield f"attention, heads of {spec.head_dim}{window}", choice
        yield f"cache write, RoPE on {rotary_dim} of {spec.head_dim}", choose_cache_write(backend, pool, rotary_dim)
    for mixer in (module for _, module in nnx.iter_modules(cast(nnx.Module, model)) if isinstance(module, Mixer)):
        state = mixer.cache_spec()
        yield (
            f"recurrent scan, {state.heads} heads of {state.key_dim} x {state.value_dim}",
            choose_scan(backend, state),
        )
        yield f"gated norm, groups of {mixer.norm_size}", choose_gated_norm(backend, state.dtype, mixer.norm_size)

    modules = [module for _, module in nnx.iter_modules(model)]  # type: ignore[arg-type]
    if backend != "native":
        yield "a norm by itself", choose_by_token(backend, model.dtype, model.config.hidden_size)
    for chains in jax.eval_shape(_chains, model):
        if chains is not None and backend != "native":
            yield "a layer's matmuls as one kernel", choose_chain(backend, model.dtype, 1, chains[-1])
    owners = {id(linear): each for each in modules if isinstance(each, Experts | Router) for _, linear in linears(each)}
    in_layers = [(path.split(".", 2)[2], linear) for path, linear in linears(model) if path.startswith("layers.")]
    outside = [(path, linear) for path, linear in linears(model) if not path.startswith(("layers.", "encoder_layers."))]
    others = [(path, linear) for path, linear in outside if linear.spec.split != "vocabulary"]
    for name, linear in [*in_layers, *others, ("head", model.output_head)]:
        rows, inputs = linear.matrix().shape
        owner = owners.get(id(linear))
        if isinstance(owner, Experts):
            shape = f"{linear.spec.experts} x {rows // linear.spec.experts} x {inputs}"
            yield f"grouped matmul {name}, {shape}", choose_experts(backend, model.dtype, *owner.projections())
            continue
        if isinstance(owner, Router):
            choice = choose_router(backend, model.dtype, linear.weight.get_value())
            yield f"routing {name}, {owner.top_k} of {rows} x {inputs}", choice
            if choice.backend == "mosaic":
                continue
        choice = choose_matmul(backend, model.dtype, linear.matrix(), gated=linear.spec.gate is not None)
        yield f"matmul {name}, {rows} x {inputs}", choice
