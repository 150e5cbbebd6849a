"""The native image engine: hands the C extension whole batches of JPEGs, and resizes the rest."""

import numpy as np
import PIL.Image

from ..interface import Array
from . import _native, reference
from .table import FILTERS, FOR_PILLOW, Style

_MAX_SIDE = 65535


def read_headers(data: Array, jobs: Array, style: Style) -> None:
    """Mark the jobs that `decode` can do, and fill in their sizes and channels."""
    if style.is_deep or max(style.size or [0]) > _MAX_SIDE:
        return
    _native.read_headers(data, jobs)
    # Pillow gives the warning or the error for images that are too large.
    if (limit := PIL.Image.MAX_IMAGE_PIXELS) is not None:
        jobs["state"][jobs["width"] * jobs["height"] > limit] = FOR_PILLOW
    if style.ids:
        jobs["state"][jobs["channels"] > 1] = FOR_PILLOW


def decode(data: Array, jobs: Array, style: Style, out: Array) -> None:
    _native.decode(data, jobs, out, FILTERS.index(style.resample), style.channels_last)


def resize(pixels: Array, job: np.void, style: Style, out: Array) -> None:
    longest = max(job[side] for side in ("width", "height", "out_width", "out_height"))
    if style.is_deep or longest > _MAX_SIDE:
        reference.resize(pixels, job, style, out)
        return
    method = FILTERS.index(style.resample)
    _native.resize(np.ascontiguousarray(pixels), np.array([job]), out, method, style.channels_last)
