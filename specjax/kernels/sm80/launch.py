"""The terms on which these kernels are launched."""

from specjax.kernels import sm90
from specjax.kernels.device import device_profile

MOST_SHARED_BYTES = 99 * 1024  # of a block, on Ada and on the consumer cards of Ampere and Blackwell
_RESERVED_BYTES = 1024  # that the driver takes for each block
_STATIC_BYTES = 128  # that Mosaic declares beside a kernel's buffers

# Left to itself, Pallas puts two barriers around every store and every inline instruction.
COMPILER_PARAMS = sm90.COMPILER_PARAMS.replace(unsafe_no_auto_barriers=True)


def shared_room(resident: int) -> int:
    """The shared memory that a block can have, if this many are to fit on an SM."""
    share = (device_profile().shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES
    return min(share, MOST_SHARED_BYTES) - _STATIC_BYTES
