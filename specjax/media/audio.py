"""From a recording in any usual form to mono samples at one rate, a stretch at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from specjax.errors import ConfigError, RequestError, brief
from specjax.media.files import is_file, name_of, opened

RATES = range(1_000, 768_001)
_BLOCK = 2**18  # samples, over all channels
_UNKNOWN_LENGTH = 2**62


def audio_libraries() -> tuple[Any, Any]:
    try:
        import soundfile
        import soxr
    except (ImportError, OSError) as error:
        raise ConfigError(
            f'Audio needs more packages ({brief(error, 60)}); in a clone of specjax, run: pip install ".[audio]"'
        ) from None
    return soundfile, soxr


class Recording:
    """It is decoded as it is read, so its length costs no memory."""

    def __init__(self, name: str, blocks: Iterator[np.ndarray], seconds: float, rate: int) -> None:
        self.name = name
        self.seconds = seconds  # as its header says
        self.rate = rate
        self._blocks = blocks
        self._held = np.zeros(0, np.float32)
        self._first = 0

    def read(self, start: int, count: int) -> np.ndarray:
        """Fewer samples at its end. `start` never goes back, nor past what has been read."""
        parts = [self._held[start - self._first :]]
        while sum(map(len, parts)) < count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
        self._held = np.concatenate(parts)
        self._first = start
        return self._held[:count]


@contextlib.contextmanager
def open_recording(source: Any, rate: int, max_seconds: float | None = None) -> Iterator[Recording]:
    """`source` is a path, a file, its bytes, or `(samples, rate)` with floats `[n]` or `[n, channels]`."""
    soundfile, _ = audio_libraries()
    name = name_of(source, "The recording")
    with contextlib.ExitStack() as stack:
        if is_file(source):
            try:
                file = stack.enter_context(soundfile.SoundFile(stack.enter_context(opened(source))))
            except (soundfile.SoundFileError, TypeError):
                raise RequestError(
                    f"{name} is damaged, or is not a WAV, FLAC, MP3 or Ogg file. "
                    "Convert another kind first, as with: ffmpeg -i FILE out.flac"
                ) from None
            frames, own_rate, blocks = file.frames, file.samplerate, _decoded(file, name)
        else:
            samples, own_rate = _given(source)
            frames, blocks = len(samples), (samples[at : at + _BLOCK] for at in range(0, len(samples), _BLOCK))
        if own_rate not in RATES:
            raise RequestError(f"{name} has {own_rate} samples a second, and may have {RATES[0]:,} to {RATES[-1]:,}")
        if not 0 < frames < _UNKNOWN_LENGTH:
            raise RequestError(f"{name} is empty or truncated")
        if max_seconds is not None and frames > max_seconds * own_rate:
            raise RequestError(f"{name} lasts {frames / own_rate:.1f} seconds, and the limit is {max_seconds:g}")
        yield Recording(name, _resampled(blocks, own_rate, rate, name), frames / own_rate, rate)


def read_audio(source: Any, rate: int, most: int) -> np.ndarray:
    """All of a recording that comes to at most this many samples."""
    with open_recording(source, rate, most / rate) as recording:
        return recording.read(0, most)


def _given(source: Any) -> tuple[np.ndarray, int]:
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], int | np.integer):
        samples: Any = np.asarray(source[0]) if hasattr(source[0], "shape") else np.zeros(0, int)
        channels = samples.shape[1] if samples.ndim == 2 else 1
        if samples.dtype.kind == "f" and samples.ndim in (1, 2) and 0 < channels <= 8:
            return samples.reshape(len(samples), channels), int(source[1])
    raise RequestError(
        "A recording is a path, bytes, or (samples, rate) with an array of floats [n] or [n, channels], "
        f"not {source!r:.60}"
    )


def _decoded(file: Any, name: str) -> Iterator[np.ndarray]:
    """No more than its header promised."""
    soundfile, _ = audio_libraries()
    left = file.frames
    try:
        while left > 0 and len(block := file.read(min(_BLOCK // file.channels, left), "float32", always_2d=True)):
            left -= len(block)
            yield block
    except soundfile.SoundFileError as error:
        raise RequestError(f"{name} is truncated or damaged ({brief(error)})") from None
    if left == file.frames:
        raise RequestError(f"{name} is empty or truncated")


def _resampled(blocks: Iterator[np.ndarray], own_rate: int, rate: int, name: str) -> Iterator[np.ndarray]:
    _, soxr = audio_libraries()
    stream = None if own_rate == rate else soxr.ResampleStream(own_rate, rate, 1, dtype="float32")
    for block in blocks:
        if not np.isfinite(block).all():
            raise RequestError(f"{name} has samples that are NaN or infinite")
        mono = block.mean(axis=1, dtype=np.float32)
        yield mono if stream is None else stream.resample_chunk(mono)
    if stream is not None:
        yield stream.resample_chunk(np.zeros(0, np.float32), last=True)
