"""The device that JAX runs on, read once. Every choice that depends on it starts here."""

import dataclasses
import functools
import os

import jax

# An H100's. Kernels that are interpreted or lowered on a machine with no GPU are planned for these.
_SMS, _SHARED_BYTES = 132, 227 * 1024


@dataclasses.dataclass(frozen=True)
class DeviceProfile:
    platform: str  # "cpu", "gpu" or "tpu"
    kind: str
    compute_capability: tuple[int, ...] = ()  # of an NVIDIA GPU
    sms: int = _SMS
    shared_bytes: int = _SHARED_BYTES  # the most shared memory that one block can have

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def is_gpu(self) -> bool:
        return self.platform == "gpu"

    @property
    def is_hopper(self) -> bool:
        return self.compute_capability == (9, 0)

    @property
    def has_mma(self) -> bool:
        """The 16-bit matrix instruction and the asynchronous copies that came with Ampere."""
        return self.compute_capability >= (8, 0)

    @property
    def has_cudnn_attention(self) -> bool:
        return self.compute_capability >= (8, 0)

    @property
    def prefill_widths(self) -> tuple[int, ...]:
        """The sizes of the chunks that a prompt is cut into."""
        return (32, 128, 512) if self.is_cpu else (128, 512, 2048)

    @property
    def prefill_between_bursts(self) -> int:
        """Tokens that hold up a stream for a few rounds' time at most."""
        return 128 if self.is_cpu else 2048

    @property
    def prefill_batch(self) -> int:
        """Short prompts that share a pass. On a GPU, a narrow chunk is bound by reading the weights."""
        return 1 if self.is_cpu else 8

    @property
    def tokens_per_step(self) -> int:
        """Roughly, the tokens whose arithmetic takes as long as reading the weights does."""
        return 8 if self.is_cpu else 256

    @property
    def max_num_seqs(self) -> int:
        return 8 if self.is_cpu else 64

    @property
    def int4_group(self) -> int:
        """The inputs that share a scale. A CPU's models are small, and lose more to a large group."""
        return 32 if self.is_cpu else 128

    @property
    def groups_the_head(self) -> bool:
        """Whether an int8 head gets several scales to a row. That wins back what a CPU loses by rounding tokens."""
        return self.is_cpu

    @property
    def dot_rows(self) -> int | None:
        """The rows of every 16-bit dot in XLA, where only a fixed shape fixes the order of its sums."""
        return None if self.is_gpu else 16


_planned_for: DeviceProfile | None = None


def device_profile() -> DeviceProfile:
    return _planned_for or _read()


def plan_for(profile: DeviceProfile) -> None:
    """For a process that only lowers kernels, which another one's device will run."""
    global _planned_for
    _planned_for = profile


def host_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _read() -> DeviceProfile:
    device = jax.local_devices()[0]
    profile = DeviceProfile(device.platform, device.device_kind)
    version = str(getattr(device, "compute_capability", "")).split(".")
    if not all(part.isdecimal() for part in version):  # AMD's read like "gfx942"
        return profile
    return dataclasses.replace(
        profile,
        compute_capability=tuple(map(int, version)),
        sms=device.core_count,
        shared_bytes=device.shared_memory_per_block_optin,
    )
