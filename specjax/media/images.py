"""From an image in any usual form to upright RGB pixels."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from specjax.errors import RequestError, brief
from specjax.media.files import is_file, name_of, opened

MAX_PIXELS = 2**26
# Pillow knows many more, some of which it hands to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


def read_image(source: Any) -> Image.Image:
    """`source` is a path, a file, its bytes, a Pillow image, or an array of bytes `[height, width, channels]`."""
    name = name_of(source, "The image")
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source, name)
        if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.ndim in (2, 3):
            return _upright_rgb(Image.fromarray(source), name)
        if not is_file(source):
            raise RequestError(f"An image is a path, bytes, a Pillow image or an array of uint8, not {source!r:.60}")
        with opened(source) as file, Image.open(file, formats=_FORMATS) as image:
            return _upright_rgb(image, name)
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise RequestError(f"{name} is not a JPEG, PNG, WebP, GIF or BMP file") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels; scale it down") from None
    except Exception as error:  # on damaged bytes, the decoders raise many types
        raise RequestError(f"{name} is truncated or damaged ({brief(error)})") from error


def _upright_rgb(image: Image.Image, name: str) -> Image.Image:
    """So far only the header has been read. What is transparent becomes white, as a viewer shows it."""
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise RequestError(f"{name} has {image.width} x {image.height} pixels, and the limit is 1 to {MAX_PIXELS:,}")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these, and not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
