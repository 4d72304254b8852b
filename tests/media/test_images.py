import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from specjax.errors import RequestError
from specjax.media.images import read_image

PIXELS = np.kron(np.array([[[255, 0, 0], [0, 0, 255]]], np.uint8), np.ones((16, 16, 1), np.uint8))  # red beside blue


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_each_format_from_bytes_a_path_and_a_file(kind, tmp_path):
    data = saved(Image.fromarray(PIXELS), kind)
    (path := tmp_path / "my imäge").write_bytes(data)
    for source in (data, path, str(path), io.BytesIO(data)):
        np.testing.assert_allclose(np.asarray(read_image(source), int)[8, [4, 28]], PIXELS[8, [4, 28]], atol=12)


def test_a_photo_is_turned_as_its_exif_says():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown a quarter turn clockwise
    found = np.asarray(read_image(saved(Image.fromarray(PIXELS), "JPEG", exif=exif)), int)
    assert found.shape == (32, 16, 3)
    np.testing.assert_allclose(found[[4, 28], 8], [[255, 0, 0], [0, 0, 255]], atol=12)


def test_alpha_palettes_and_greys():
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 0, 0, 255, 0])
    palette.putpixel((1, 0), 1)
    cases = [
        (saved(Image.new("RGBA", (1, 1), (0, 0, 0, 0)), "PNG"), [[255, 255, 255]]),
        (saved(Image.new("LA", (1, 1), (0, 128)), "PNG"), [[127, 127, 127]]),
        (saved(palette, "PNG", transparency=0), [[255, 255, 255], [0, 255, 0]]),
        (saved(Image.new("L", (1, 1), 90), "PNG"), [[90, 90, 90]]),
        (saved(Image.fromarray(np.array([[90 * 257]], np.uint16)), "PNG"), [[90, 90, 90]]),
    ]
    for data, expected in cases:
        assert np.asarray(read_image(data))[0].tolist() == expected


@pytest.mark.parametrize("side", [8193, 60_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    data = saved(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(RequestError, match="67,108,864"):
        read_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not a JPEG"),
        (saved(Image.new("L", (1, 1)), "TIFF"), "not a JPEG"),
        (saved(Image.fromarray(PIXELS), "PNG")[:60], "truncated or damaged"),
        ("no such file.png", "Cannot read no such file.png"),
        (PIXELS / 255, "array of uint8"),
    ],
    ids=range(5),
)
def test_what_is_no_image_is_named(source, cause):
    with pytest.raises(RequestError, match=cause):
        read_image(source)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_damaged_file_is_read_or_refused(kind):
    whole = saved(Image.fromarray(PIXELS), kind)
    draw = random.Random(0)
    refused = 0
    for _ in range(100):
        data = bytearray(whole)
        data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            assert read_image(bytes(data)).mode == "RGB"
        except RequestError:
            refused += 1
    assert refused
