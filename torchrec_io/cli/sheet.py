"""Drawing a contact sheet."""

import math

import numpy as np
import PIL.Image
from PIL import ImageDraw

from ..codec.interface import Array

_TILE, _CAPTION, _MARGIN = 192, 18, 6


def tile(pixels: Array | ValueError | None) -> PIL.Image.Image | None:
    """Scale `[H, W, C]` to fit a cell. An error becomes a cross."""
    if pixels is None:
        return None
    if isinstance(pixels, ValueError):
        cross = PIL.Image.new("RGB", (_TILE // 2, _TILE // 2), "#eeeeee")
        for line in ((0, 0, *cross.size), (0, cross.height, cross.width, 0)):
            ImageDraw.Draw(cross).line(line, "red", 5)
        return cross
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:  # Nothing says what their range is, so stretch it.
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0) / 2
        pixels = np.rint((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).astype(np.uint8)
    picture = PIL.Image.fromarray(pixels).convert("RGB")
    scale = _TILE / max(picture.size)
    method = PIL.Image.Resampling.NEAREST if scale > 1 else PIL.Image.Resampling.LANCZOS
    return picture.resize([max(1, round(side * scale)) for side in picture.size], method)


def draw(tiles: list[tuple[PIL.Image.Image | None, str]]) -> PIL.Image.Image:
    columns = math.ceil(math.sqrt(len(tiles)))
    width, height = _TILE + _MARGIN, _TILE + _CAPTION + _MARGIN
    size = columns * width + _MARGIN, -(-len(tiles) // columns) * height + _MARGIN
    sheet = PIL.Image.new("RGB", size, "white")
    for i, (picture, caption) in enumerate(tiles):
        cell = PIL.Image.new("RGB", (_TILE, _TILE + _CAPTION), "#eeeeee")
        if picture is not None:
            cell.paste(picture, ((_TILE - picture.width) // 2, (_TILE - picture.height) // 2))
        ImageDraw.Draw(cell).text((3, _TILE + 2), caption or f"#{i}", "black", font_size=12)
        sheet.paste(cell, (_MARGIN + i % columns * width, _MARGIN + i // columns * height))
    return sheet
