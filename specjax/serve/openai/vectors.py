"""`prompt_embeds`: a float matrix, as a .npy file in base64."""

import base64
import contextlib
import io
import math

import numpy as np
from numpy.lib import format as npy

from specjax.serve.errors import ApiError


def read_vectors(text: str) -> np.ndarray:
    """The header's shape is never allocated, only compared with the bytes that came."""
    with contextlib.suppress(Exception):  # on damaged bytes, the parser of the header raises many types
        file = io.BytesIO(base64.b64decode(text, validate=True))
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(file)
        values = np.frombuffer(file.read(), dtype)
        if dtype.kind == "f" and len(shape) == 2 and values.size == math.prod(shape):
            return values.reshape(shape, order="F" if by_column else "C")
    raise ApiError("prompt_embeds must be a .npy file of one float matrix, in base64.", param="prompt_embeds")
