"""Drawing a contact sheet."""

import math
from typing import TypeAlias

import numpy as np
import PIL.Image
from PIL import ImageDraw

from ..codec.interface import Array
from .pixels import Box

Tile: TypeAlias = tuple[PIL.Image.Image | None, str]
"""A picture, and its caption."""

_TILE, _CAPTION, _MARGIN = 192, 18, 6
_HUES = "ff3b30 34e05a 3d9bff ffd60a ff5ce1 2fe6e0 ff9500 b08cff b6f03c ffb3a7"
_COLOURS = np.array([list(bytes.fromhex(hue)) for hue in _HUES.split()], np.uint8)
_IGNORED = 255  # By convention, the class id of pixels to ignore.


def cross() -> PIL.Image.Image:
    """Return the placeholder for an image that cannot be decoded."""
    picture = PIL.Image.new("RGB", (_TILE // 2, _TILE // 2), "#eeeeee")
    for line in ((0, 0, *picture.size), (0, picture.height, picture.width, 0)):
        ImageDraw.Draw(picture).line(line, "red", 5)
    return picture


def scaled(pixels: Array) -> PIL.Image.Image:
    """Scale `[H, W, C]` to fit a cell."""
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:  # The range of values is unknown, so stretch it to 0..255.
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0) / 2
        pixels = np.rint((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).astype(np.uint8)
    picture = PIL.Image.fromarray(pixels).convert("RGB")
    scale = _TILE / max(picture.size)
    method = PIL.Image.Resampling.NEAREST if scale > 1 else PIL.Image.Resampling.LANCZOS
    return picture.resize([max(1, round(side * scale)) for side in picture.size], method)


def masked(picture: PIL.Image.Image, mask: Array | None) -> PIL.Image.Image:
    """Tint a picture by a mask of ids `[H, W]` or of colours `[H, W, 3]`. Zero stays clear."""
    if mask is None:
        return picture
    if mask.ndim == 3:
        colours, is_set = mask, mask.any(axis=2)
    else:
        colours, is_set = _COLOURS[(mask.astype(np.int64) - 1) % len(_COLOURS)], mask != 0
        # Otherwise the mask is binary, and 255 is its class.
        if (is_set & (mask != _IGNORED)).any():
            colours[mask == _IGNORED] = 255
    tint = PIL.Image.fromarray(np.dstack([colours, is_set * np.uint8(140)]))
    tint = tint.resize(picture.size, PIL.Image.Resampling.NEAREST)
    return PIL.Image.alpha_composite(picture.convert("RGBA"), tint).convert("RGB")


def boxed(picture: PIL.Image.Image, boxes: list[Box]) -> PIL.Image.Image:
    """Draw boxes onto a picture, in one colour for each label."""
    pen, labels = ImageDraw.Draw(picture), list(dict.fromkeys(box.label for box in boxes))
    for box in boxes:
        colour = tuple(_COLOURS[labels.index(box.label) % len(_COLOURS)].tolist())
        left, right = sorted(x * (picture.width - 1) for x in (box.left, box.right))
        top, bottom = sorted(y * (picture.height - 1) for y in (box.top, box.bottom))
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        if box.label:
            corner = left + 2, top
            pen.rectangle(pen.textbbox(corner, f"{box.label} ", font_size=10), colour)
            pen.text(corner, box.label, "black", font_size=10)
    return picture


def square(tiles: list[Tile], first_number: int) -> list[list[Tile]]:
    """Arrange tiles in a roughly square grid. A tile without a caption gets its record number."""
    tiles = [
        (picture, caption or f"#{i}") for i, (picture, caption) in enumerate(tiles, first_number)
    ]
    columns = math.ceil(math.sqrt(len(tiles)))
    return [tiles[first : first + columns] for first in range(0, len(tiles), columns)]


def draw(rows: list[list[Tile]]) -> PIL.Image.Image:
    width, height = _TILE + _MARGIN, _TILE + _CAPTION + _MARGIN
    size = max(map(len, rows)) * width + _MARGIN, len(rows) * height + _MARGIN
    sheet = PIL.Image.new("RGB", size, "white")
    for y, row in enumerate(rows):
        for x, (picture, caption) in enumerate(row):
            cell = PIL.Image.new("RGB", (_TILE, _TILE + _CAPTION), "#eeeeee")
            if picture is not None:
                cell.paste(picture, ((_TILE - picture.width) // 2, (_TILE - picture.height) // 2))
            ImageDraw.Draw(cell).text((3, _TILE + 2), caption, "black", font_size=12)
            sheet.paste(cell, (_MARGIN + x * width, _MARGIN + y * height))
    return sheet
