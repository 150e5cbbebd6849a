"""The reference engine, by Pillow. The C extension must match it bit for bit.

It decodes an image, converts its channels to a mode as TensorFlow does, and resizes it.
"""

import math
from typing import Any

import numpy as np
import PIL.Image

from ..interface import Array
from .formats import load_jpeg, opened
from .table import FILTERS, FLIP_FIRST, FLIP_LAST, Style

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
"""The 8-bit mode for each number of channels."""
# In these modes Pillow treats alpha as any other channel.
_WEIGHTED_MODES = {1: "L", 2: "La", 3: "RGB", 4: "RGBa"}

_DEEP_PNGS = {"I;16B", "LA;16B", "RGB;16B", "RGBA;16B"}
# Pillow stretches gray of fewer bits to 0..255.
_GRAY_STEPS = {"L;2": 85, "L;4": 17}


def stored_channels(image: PIL.Image.Image) -> int:
    if image.format == "GIF":
        return 3
    if image.mode == "P":
        return 4 if image.has_transparency_data else 3
    if image.mode == "LA" or _layout(image) == "LA;16B":  # Pillow widens the latter to RGBA.
        return 2
    if image.mode == "RGBA" or _is_bmp32(image):
        return 4
    return 3 if len(image.getbands()) > 2 else 1


def decode(encoded: bytes, channels: int, shrink: int, style: Style) -> Array:
    """Return a whole image as `[H, W, channels]`; a JPEG at `1 / shrink` of its size."""
    with opened(encoded) as image:
        layout, mode = _layout(image), MODES[channels]
        if image.mode in ("I", "F"):
            raise ValueError("it has 32-bit pixels")
        if image.format == "JPEG":
            image = load_jpeg(encoded, gray=channels < 3 and not style.ids, shrink=shrink)
        elif _is_bmp32(image) and mode in ("LA", "RGBA"):
            image = _with_layout(image, "RGBA", "BGRA")
        image.load()

        has_16_bits = layout in _DEEP_PNGS or image.mode.startswith("I;16")
        needs_16_bits = style.is_deep or ("transparency" in image.info and channels % 2 == 0)
        if has_16_bits and needs_16_bits:
            pixels = _deep_channels(_deep_pixels(image, layout, encoded), image, channels)
            return pixels if style.is_deep else (pixels >> 8).astype(np.uint8)
        if not style.ids:
            pixels = np.atleast_3d(np.asarray(_converted(image, mode, style.size is not None)))
            return pixels.astype(np.uint16) * np.uint16(257) if style.is_deep else pixels
    # An image that has no ids is not damaged, so this is outside `opened`.
    return _ids(np.asarray(image), image.mode, layout)[..., None]


def premultiplied(pixels: Array, undo: bool = False) -> Array:
    """Weight the colours of `[H, W, 2 or 4]` pixels by their alpha, or undo that."""
    height, width, channels = pixels.shape
    plain, weighted = MODES[channels], _WEIGHTED_MODES[channels]
    source, target = (weighted, plain) if undo else (plain, weighted)
    image = PIL.Image.frombytes(source, (width, height), pixels.tobytes()).convert(target)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(pixels.shape)


def _layout(image: Any) -> str | None:
    """Return how a PNG's pixels are stored, which Pillow forgets when it has loaded them."""
    return image.tile[0].args if image.format == "PNG" and image.tile else None


def _is_bmp32(image: Any) -> bool:
    """Whether BMP pixels have a fourth byte: Pillow ignores it, TensorFlow takes it for alpha."""
    return bool(image.format == "BMP" and image.tile[0].args[0] == "BGRX")


def _with_layout(image: Any, mode: str, layout: str) -> PIL.Image.Image:
    """Tell Pillow, before it loads an image, that its pixels are stored in another way."""
    (tile,) = image.tile
    args = layout if isinstance(tile.args, str) else (layout, *tile.args[1:])
    image.tile, image._mode = [tile._replace(args=args)], mode
    return image  # type: ignore[no-any-return]


def _converted(image: PIL.Image.Image, mode: str, is_resized: bool) -> PIL.Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip at 255.
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    elif image.mode == "CMYK" and image.format == "JPEG":
        inks = np.asarray(image).astype(np.uint16)
        # Pillow takes every file to be inverted, as only Adobe's are.
        light = 255 - inks if "adobe" in image.info else inks
        # Whole images match TensorFlow, which rounds down. Resized ones match Pillow.
        pixels = (light[..., :3] * light[..., 3:] + (127 if is_resized else 0)) // 255
        image = PIL.Image.fromarray(pixels.astype(np.uint8))
    return image if image.mode == mode else image.convert(mode)


def _ids(pixels: Array, mode: str, layout: str | None) -> Array:
    if mode == "1":
        return pixels.view(np.uint8) & 1
    if mode in ("P", "L"):
        return pixels // _GRAY_STEPS[layout] if layout in _GRAY_STEPS else pixels
    if mode in ("PA", "LA"):
        return pixels[..., 0]
    if not mode.startswith("I;16"):
        raise ValueError(
            f'holds a colour image ({mode}), which has no class ids for mode "P". Read it with '
            'Image(resample="nearest"), and map its colours to ids.'
        )
    if pixels.max() > 255:
        raise ValueError(
            f'holds ids up to {pixels.max()}, and mode "P" is uint8. Read it with '
            'Image("I;16", resample="nearest").'
        )
    return pixels.astype(np.uint8)


def _deep_pixels(image: PIL.Image.Image, layout: str | None, encoded: bytes) -> Array:
    if image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16)[..., None]
    with opened(encoded) as again:
        if layout == "LA;16B":  # Its four bytes a pixel can pass for RGBA.
            return np.asarray(_with_layout(again, "RGBA", "RGBA")).view(">u2").astype(np.uint16)
        # Pillow keeps the high byte of each sample. Told the other byte order, it keeps the low.
        low = np.asarray(_with_layout(again, image.mode, f"{image.mode};16L"))
    pixels: Array = np.asarray(image).astype(np.uint16) << 8 | low
    return pixels


def _deep_channels(pixels: Array, image: PIL.Image.Image, channels: int) -> Array:
    stored = pixels.shape[2]
    colour = pixels[..., : 3 if stored > 2 else 1]
    if stored % 2 == 0:
        alpha = pixels[..., -1:]
    else:
        is_clear = (colour == np.array(image.info.get("transparency", -1))).all(2, keepdims=True)
        alpha = np.where(is_clear, 0, 65535)
    if channels > 2:
        colour = np.broadcast_to(colour, (*pixels.shape[:2], 3))
    elif stored > 2:
        colour = (colour @ np.array([[9797], [19234], [3737]]) + 16384) >> 15  # libpng's weights
    planes = [colour, alpha] if channels in (2, 4) else [colour]
    return np.concatenate(planes, axis=2).astype(np.uint16)


def resize(pixels: Array, job: np.void) -> Array:
    """Return the part of decoded `[H, W, C]` pixels that a job shows: cropped, resized and cut."""
    left, top = (job["corner"] / job["shrink"]).tolist()
    box_width, box_height = (job["box"] / job["shrink"]).tolist()
    # A box's edges may fall inside pixels.
    x, y = int(left), int(top)
    pixels = pixels[y : math.ceil(top + box_height), x : math.ceil(left + box_width)]
    left, top = left - x, top - y
    height, width, channels = pixels.shape
    if job["flip"] == FLIP_FIRST:
        pixels, left = pixels[:, ::-1], width - left - box_width
    right, bottom = left + box_width, top + box_height
    new_width, new_height = new_size = tuple(job["scaled"].tolist())
    method = PIL.Image.Resampling[FILTERS[job["filter"]].upper()]

    def resized(image: PIL.Image.Image) -> PIL.Image.Image:
        if job["down_first"]:
            image = image.resize((width, new_height), method, (0, top, width, bottom))
            return image.resize(new_size, method, (left, 0, right, new_height))
        image = image.resize((new_width, height), method, (left, 0, right, height))
        return image.resize(new_size, method, (0, top, new_width, bottom))

    if pixels.dtype == np.uint16:
        planes = [PIL.Image.fromarray(pixels[..., c].astype(np.int32)) for c in range(channels)]
        pixels = np.stack([np.asarray(resized(plane)) for plane in planes], 2).clip(0, 65535)
    else:
        mode = _WEIGHTED_MODES[channels]
        image = resized(PIL.Image.frombytes(mode, (width, height), pixels.tobytes()))
        pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(new_height, new_width, channels)
    if job["flip"] == FLIP_LAST:
        pixels = pixels[:, ::-1]
    (x, y), (width, height) = job["cut"].tolist(), job["shown"].tolist()
    return pixels[y : y + height, x : x + width]
