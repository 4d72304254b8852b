"""Which kernels attend to a pool, and write to it. Only the pool's shape and dtype matter, so it may be abstract."""

from specjax.kernels.choice import Backend, Choice, choose_kernel, dtype_objection
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool, QuantizedPool

_HEAD_SIZES = (64, 128, 256)
_ROTARY_STEP = 16


def choose_attention(backend: Backend, pool: Pool, *, biased: bool = False) -> Choice:
    objection = "it adds no bias by distance" if biased else _pool_objection(pool)
    return choose_kernel(backend, objection, has_sm80=True, has_native=True)


def choose_cache_write(backend: Backend, pool: Pool, rotary_dim: int) -> Choice:
    objection = _pool_objection(pool)
    if isinstance(pool, QuantizedPool):
        objection = f"it needs 16-bit pages, not {pool.dtype}"
    elif rotary_dim % _ROTARY_STEP:
        objection = f"it needs RoPE over a multiple of {_ROTARY_STEP} elements, not {rotary_dim}"
    return choose_kernel(backend, objection, has_sm80=True, has_native=not isinstance(pool, QuantizedPool))


def _pool_objection(pool: Pool) -> str | None:
    *_, page_size, head_dim = pool.data.shape
    if head_dim not in _HEAD_SIZES:
        return f"it needs a head size of 64, 128 or 256, not {head_dim}"
    if page_size != PAGE_SIZE:
        return f"it needs pages of {PAGE_SIZE} slots, not {page_size}"
    return None if isinstance(pool, QuantizedPool) else dtype_objection(pool.dtype)
