"""Crops and resizes with Pillow, which defines what is right."""

import numpy as np
import PIL.Image

from ..interface import Array
from .colours import MODES


def resize(pixels: Array, job: np.void, resample: str) -> Array:
    """Cut the job's box out of `[H, W, C]` pixels, resize it and flip it."""
    shrink = int(job["shrink"])
    left, top = int(job["left"]), int(job["top"])
    right, bottom = left + int(job["box_width"]), top + int(job["box_height"])
    # In an image that was decoded smaller, a box's edges may fall inside pixels.
    x, y = left // shrink, top // shrink
    pixels = pixels[y : -(-bottom // shrink), x : -(-right // shrink)]
    box = (left / shrink - x, top / shrink - y, right / shrink - x, bottom / shrink - y)
    size = int(job["out_width"]), int(job["out_height"])
    method = PIL.Image.Resampling[resample.upper()]

    height, width, channels = pixels.shape
    if pixels.dtype == np.uint8:
        image = PIL.Image.frombytes(MODES[channels], (width, height), pixels.tobytes())
        pixels = np.asarray(image.resize(size, method, box)).reshape(size[1], size[0], channels)
    else:
        planes = [PIL.Image.fromarray(pixels[..., c].astype(np.int32)) for c in range(channels)]
        resized = np.stack([np.asarray(plane.resize(size, method, box)) for plane in planes], 2)
        pixels = resized.clip(0, 65535).astype(np.uint16)
    return pixels[:, ::-1] if job["flip"] else pixels
