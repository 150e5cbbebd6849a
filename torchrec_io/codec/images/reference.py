"""The reference resize, by Pillow. The C extension must match it bit for bit."""

import numpy as np
import PIL.Image

from ..interface import Array
from .table import Style

# In these modes Pillow treats alpha as any other channel.
_MODES = {1: "L", 2: "La", 3: "RGB", 4: "RGBa"}


def resize(pixels: Array, job: np.void, style: Style, out: Array) -> None:
    """Crop, resize and flip decoded `[H, W, C]` pixels into a job's part of `out`."""
    shrink = int(job["shrink"])
    left, top = int(job["left"]), int(job["top"])
    right, bottom = left + int(job["box_width"]), top + int(job["box_height"])
    # In an image that was decoded smaller, a box's edges may fall inside pixels.
    x, y = left // shrink, top // shrink
    pixels = pixels[y : -(-bottom // shrink), x : -(-right // shrink)]
    height, width, channels = pixels.shape
    new_width, new_height = int(job["out_width"]), int(job["out_height"])
    method = PIL.Image.Resampling[style.resample.upper()]

    def across(image: PIL.Image.Image) -> PIL.Image.Image:
        box = left / shrink - x, 0, right / shrink - x, image.height
        return image.resize((new_width, image.height), method, box)

    def down(image: PIL.Image.Image) -> PIL.Image.Image:
        box = 0, top / shrink - y, image.width, bottom / shrink - y
        return image.resize((image.width, new_height), method, box)

    def both(image: PIL.Image.Image) -> PIL.Image.Image:
        return across(down(image)) if job["down_first"] else down(across(image))

    if style.is_deep:
        planes = [PIL.Image.fromarray(pixels[..., c].astype(np.int32)) for c in range(channels)]
        pixels = np.stack([np.asarray(both(plane)) for plane in planes], 2).clip(0, 65535)
    else:
        image = both(PIL.Image.frombytes(_MODES[channels], (width, height), pixels.tobytes()))
        pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(new_height, new_width, channels)
    style.target(out, job)[...] = (pixels[:, ::-1] if job["flip"] else pixels).transpose(2, 0, 1)
