import io
import random
import sys

import numpy as np
import pytest
import soundfile

from specjax.errors import ConfigError, RequestError
from specjax.media import audio
from specjax.media.audio import open_recording, read_audio

RATE = 16_000


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def saved(samples, rate, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, subtype=subtype)
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8_000, 1),
        ("WAV", "PCM_24", 44_100, 2),
        ("FLAC", None, 96_000, 2),
        ("MP3", None, 44_100, 2),
        ("OGG", "VORBIS", 22_050, 1),
        ("OGG", "OPUS", 48_000, 2),
    ],
)
def test_each_format_at_any_rate_comes_out_as_the_same_tone(kind, subtype, rate, channels):
    samples = np.stack([tone(rate) * 1.5, tone(rate) * 0.5], axis=1) if channels == 2 else tone(rate)
    found = read_audio(saved(samples, rate, kind, subtype), RATE, 2 * RATE)
    assert len(found) == RATE and found.dtype == np.float32
    np.testing.assert_allclose(found[1000:-1000], tone(RATE)[1000:-1000], atol=0.05)


def test_overlapping_stretches_are_those_of_the_whole_and_little_is_held(monkeypatch, tmp_path):
    source = tone(44_100, 3), 44_100
    whole = read_audio(source, RATE, 3 * RATE)
    (path := tmp_path / "my tøne").write_bytes(saved(*source, subtype="FLOAT"))
    monkeypatch.setattr(audio, "_BLOCK", 1000)
    with open_recording(path, RATE) as recording:
        for start in range(0, 4 * RATE, 3000):
            np.testing.assert_allclose(recording.read(start, 4000), whole[start : start + 4000], atol=1e-6)
            assert len(recording._held) < 6000


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not a WAV"),
        (b"\0\0\0\x18ftypM4A " + bytes(99), "ffmpeg"),
        (saved(np.zeros(0), RATE), "empty"),
        (saved(tone(100), 100), "100 samples a second"),
        (saved(tone(RATE, 2.5), RATE), r"lasts 2\.5 seconds, and the limit is 2"),
        (saved(np.array([np.nan]), RATE, subtype="FLOAT"), "NaN"),
        (saved(tone(RATE), RATE, "FLAC")[:3000], "truncated"),
        ("no such file.wav", "Cannot read no such file.wav"),
        (tone(RATE), r"\(samples, rate\)"),
        ((np.zeros(9, np.int16), RATE), "floats"),
        ((np.zeros((2, RATE)), RATE), "channels"),
    ],
    ids=range(11),
)
def test_what_cannot_be_heard_is_named(source, cause):
    with pytest.raises(RequestError, match=cause):
        read_audio(source, RATE, 2 * RATE)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_damaged_file_is_read_or_refused(kind):
    whole = saved(tone(RATE, 0.2), RATE, kind)
    draw = random.Random(0)
    refused = 0
    for _ in range(100):
        data = bytearray(whole[: draw.randrange(50, 2 * len(whole))])
        data[draw.randrange(50)] = draw.randrange(256)
        try:
            assert np.isfinite(read_audio(bytes(data), RATE, RATE)).all()
        except RequestError:
            refused += 1
    assert refused


def test_a_missing_library_is_one_line_with_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(ConfigError, match=r'^[^\n]*pip install "\.\[audio\]"$'):
        read_audio(b"", RATE, RATE)
