"""Norms and activations that run by themselves, outside a matmul's kernel."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.activations import PlainActivation, activate
from specjax.kernels.choice import Backend, Choice, choose_kernel, dtype_objection
from specjax.kernels.invariant import stored
from specjax.kernels.norm import CenteredNorm, Norm


def normalize(x: Float[Array, "... H"], norm: Norm | CenteredNorm, backend: Backend) -> Float[Array, "... H"]:
    """In 16 bits XLA takes four or five launches for it."""
    if choose_by_token(backend, x.dtype, x.shape[-1]).backend == "xla":
        return norm(x)

    from specjax.kernels.sm80 import by_token  # Pallas takes a second to import

    return by_token.normalize(x.reshape(-1, x.shape[-1]), norm).reshape(x.shape)


def activated(name: PlainActivation, x: Float[Array, "... H"], backend: Backend = "xla") -> Float[Array, "... H"]:
    """Hopper has a kernel for it only because XLA's would not have the bits of a chain."""
    if backend != "mosaic" or choose_by_token(backend, x.dtype, x.shape[-1]).backend == "xla":
        wide = x.astype(jnp.float32)
        # `activate` has the only form of GELU that Mosaic lowers. JAX's own is more exact far below zero.
        y = jax.nn.gelu(wide, approximate=False) if name == "gelu" else activate(name, wide)
        return stored(y.astype(x.dtype))

    from specjax.kernels.sm80 import by_token

    return by_token.activation(x.reshape(-1, x.shape[-1]), name=name).reshape(x.shape)


def choose_by_token(backend: Backend, dtype: DTypeLike, width: int) -> Choice:
    objection = dtype_objection(dtype) or (f"it needs a multiple of 64 inputs, not {width}" if width % 64 else None)
    return choose_kernel(backend, objection, has_sm80=True)
