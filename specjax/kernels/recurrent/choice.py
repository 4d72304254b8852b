"""Whether a recurrent layer takes the Hopper kernels. The number of tokens plays no part."""

from specjax.kernels.choice import Backend, Choice, choose_kernel, dtype_objection
from specjax.kernels.recurrent.tokens import RecurrentSpec

_WIDEST_KEY = 256  # a thread holds a quarter as many entries of the state in its registers
LONGEST_WINDOW = 8  # of the convolution


def choose_scan(backend: Backend, spec: RecurrentSpec) -> Choice:
    """For the convolution, the recurrence and the replay, which all go the same way."""
    return choose_kernel(backend, dtype_objection(spec.dtype) or _objection(spec))


def _objection(spec: RecurrentSpec) -> str | None:
    if spec.key_dim % 32 or spec.key_dim > _WIDEST_KEY:
        return f"it needs keys of a multiple of 32 elements, up to {_WIDEST_KEY}, not {spec.key_dim}"
    if spec.value_dim % 32:
        return f"it needs values of a multiple of 32 elements, not {spec.value_dim}"
    if spec.heads % 4:
        return f"it needs a multiple of 4 heads, not {spec.heads}"
    if not 2 <= spec.kernel_size <= LONGEST_WINDOW:
        return f"it needs a convolution over 2 to {LONGEST_WINDOW} tokens, not {spec.kernel_size}"
    return None
