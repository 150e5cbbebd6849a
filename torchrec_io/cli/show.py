"""Draw the first records' images, with their boxes and masks, as a PNG contact sheet.

examples:
  torchrec-io show data/
  torchrec-io show data/ --feature image/encoded --label image/class/text -o sheet.png
  torchrec-io show data/ --feature pixels --dtype float32 --shape height,width,3
  torchrec-io show bridge_dataset -n 4 --frames 6      # a row for each episode
"""

import io
import math
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import PIL.Image
from PIL import ImageDraw

from ..codec.interface import Array, Kind
from ..errors import FeatureError, warn
from ..storage.discovery.patterns import locate
from . import data, pixels
from .command import OK, counted, position, positive
from .data import BARE, Feature, Record, label_text

_SAMPLE_RECORDS = 16  # The number of records that decide which feature is the image.

Tile: TypeAlias = tuple[PIL.Image.Image | None, str]
"""A picture, and its caption."""

_TILE, _CAPTION, _MARGIN = 192, 18, 6
_HUES = "ff3b30 34e05a 3d9bff ffd60a ff5ce1 2fe6e0 ff9500 b08cff b6f03c ffb3a7"
_COLOURS = np.array([list(bytes.fromhex(hue)) for hue in _HUES.split()], np.uint8)
_IGNORED = 255  # By convention, the class id of pixels to ignore.


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--feature", help="the image feature (default: the first that looks like one)")
    add("--label", help="the feature to caption with (default: one named like a label)")
    add("--mask", help="the feature to lay over the image (default: one named like a mask)")
    add("--plain", action="store_true", help="draw no boxes and no mask")
    add("--shape", help="of raw pixels: sizes or integer features, with commas between")
    add("--dtype", help="of raw pixels (default: from their size)")
    add("--frames", type=positive, default=8, help="of each episode or video (default: 8)")
    add("-n", "--count", type=positive, default=16, help="records (default: 16)")
    add("--at", type=position, default=0, metavar="N", help="start at record N")
    add("-o", "--output", default="contact-sheet.png", help="default: contact-sheet.png")


def run(args: Namespace) -> tuple[Any, int]:
    if not args.output.lower().endswith(".png"):
        raise ValueError(f"The output must be a .png file, not {args.output}.")
    opened = data.open_data(args)
    if not (records := list(map(_with_first_steps, opened.records(args)))):
        raise FeatureError("The files have no records to show.")
    renderer = _Renderer(opened, records, args)
    frames = [_frames(each, renderer.name, args.frames) for each in records]
    has_frames = any(len(each) > 1 for each in frames)
    rows = [
        [renderer.tile(frame, step if has_frames else None) for step, frame in each.items()]
        for each in frames
    ]
    if renderer.bad and not renderer.images:
        raise FeatureError(renderer.bad[0])
    content = io.BytesIO()
    rows = rows if has_frames else _square([row[0] for row in rows], args.at)
    _draw(rows).save(content, "PNG")
    locate(args.output).write(content.getvalue())
    return {
        "output": args.output,
        "feature": None if renderer.name == BARE else renderer.name,
        "label": renderer.label,
        "captions": [renderer.caption(each) for each in records],
        "images": renderer.images,
        "frames": list(map(list, frames)) if has_frames else None,
        "boxes": renderer.boxes,
        "mask": renderer.mask if renderer.masks else None,
        "bad_images": renderer.bad,
    }, OK


def lines(report: Any) -> Iterator[str]:
    bad = report["bad_images"]
    yield from bad
    images = counted(report["images"], "frame" if report["frames"] else "image")
    feature = "" if report["feature"] is None else f' of "{report["feature"]}"'
    extras = [f"{report['boxes']:,} box{'es' * (report['boxes'] > 1)}"] * bool(report["boxes"])
    extras += [f'the masks of "{report["mask"]}"'] * bool(report["mask"])
    overlaid = f", with {' and '.join(extras)}," if extras else ""
    crossed = f", and a cross for {counted(len(bad), 'bad one')}" if bad else ""
    yield f"Drew {images}{feature}{overlaid} in {report['output']}{crossed}"


class _Renderer:
    """Chooses the features to show, draws a record's or frame's tile, and counts what it drew."""

    def __init__(self, opened: data.Data, records: list[Record], args: Namespace) -> None:
        self.args = args
        self.name = args.feature or _choose_image(records, args)
        self.label = args.label or _choose_label(records, self.name)
        masks = (pixels.find_mask(record, self.name) for record in records)
        self.mask = args.mask or next(filter(None, masks), None)
        names = _names(records)
        for wanted in (self.name, self.label, self.mask):
            if wanted and wanted not in names:
                has = "It is no Example" if names == [BARE] else f"It has: {names}"
                raise FeatureError(f"{records[0].place}: no feature {wanted!r}. {has}.")
        self.class_names = opened.describe()[1]
        self.is_encoded = _is_encoded(records, self.name)
        self.images = self.boxes = self.masks = 0
        self.bad: list[str] = []

    def tile(self, record: Record, step: int | None) -> Tile:
        caption = self.caption(record) if step is None else f"{step}  {self.caption(record)}"
        try:
            image = pixels.extract(record, self.name, self.args, self.is_encoded)
        except ValueError as error:
            where = "" if step is None else f"in frame {step}, "
            self.bad.append(f"{record.place}: {where}{error}")
            return _cross(), caption
        if image is None:
            return None, caption
        self.images += 1
        picture = _scaled(image)
        if self.args.plain:
            return picture, caption
        try:
            if self.mask and (ids := pixels.mask(record, self.mask, image.shape)) is not None:
                picture = _masked(picture, ids)
                self.masks += 1
        except ValueError as error:
            warn(f"{record.place}: {error}")
        boxes = pixels.boxes(record, image.shape, self.class_names)
        self.boxes += len(boxes)
        return _boxed(picture, boxes), caption

    def caption(self, record: Record) -> str:
        if self.label is None:
            return ""
        values = record.get(self.label).values[:8]
        return ", ".join(dict.fromkeys(label_text(self.label, v, self.class_names) for v in values))


def _with_first_steps(record: Record) -> Record:
    """Add each feature list's first step as a feature, unless a feature has that name."""
    lists = {name: steps for name, steps in record.lists.items() if name not in record.features}
    firsts = {name: steps[0] for name, steps in lists.items() if steps}
    return replace(record, features=firsts | record.features, lists=lists)


def _frames(record: Record, name: str, most: int) -> dict[int, Record]:
    """Return up to `most` evenly spaced steps of an episode or video, as records by step number.

    A record with a single image is its own step 0.
    """
    blobs = record.get(name).blobs
    count = len(blobs) if blobs and len(blobs[0]) != 1 else 1
    count = len(record.lists.get(name, ())) or count
    if count == 1:
        return {0: record}
    group, frames = name.partition("/")[0] + "/" if "/" in name else "", {}
    for step in np.linspace(0, count - 1, min(most, count)).round().astype(int).tolist():
        features = dict(record.features)
        for other, (kind, values) in record.features.items():
            size, rest = divmod(len(values), count)
            if other in record.lists:
                steps = record.lists[other]
                features[other] = steps[step] if step < len(steps) else Feature(kind, [])
            elif not rest and other.startswith(group) and not other.endswith("shape"):
                features[other] = Feature(kind, values[step * size : (step + 1) * size])
        frames[step] = replace(record, features=features, lists={})
    return frames


def _names(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for each in records for name in each.features))


def _is_encoded(records: list[Record], name: str) -> bool:
    """Whether a feature holds encoded images. Raw pixels may match a signature, but no header."""
    return any(each.get(name).image_header() for each in records)


def _choose_image(records: list[Record], args: Namespace) -> str:
    def rank(name: str) -> tuple[bool, ...]:
        kind = next(each.features[name].kind for each in records if name in each.features)
        is_mask, is_bytes = bool(pixels.MASK_NAME.search(name)), kind is Kind.BYTES
        return not _is_encoded(records, name), not is_bytes, is_mask, "im" not in name

    names = _names(records)
    for name in sorted(names, key=rank):
        is_encoded = _is_encoded(records, name)
        is_image = []
        for record in records[:_SAMPLE_RECORDS]:
            try:
                if (image := pixels.extract(record, name, args, is_encoded)) is not None:
                    is_image.append(min(image.shape[:2]) > 1)
            except ValueError:
                is_image.append(False)
        if any(is_image) and (is_encoded or sum(is_image) >= len(is_image) / 2):
            return name
    if names == [BARE]:
        problem = "the record is no Example, and no image. Describe"
    else:
        problem = f"none of {names} looks like an image. Name it with --feature, and describe"
    raise FeatureError(f"{records[0].place}: {problem} raw pixels with --shape and --dtype.")


def _choose_label(records: list[Record], image_name: str) -> str | None:
    patterns = "class/text|class_name", "label|class", "instruction|caption|filename"
    for record, pattern in product(records, patterns):
        for name, feature in record.features.items():
            is_named = name != image_name and re.search(pattern, name)
            if is_named and feature.values and not feature.image_header():
                return name
    return None


def _cross() -> PIL.Image.Image:
    """Return the placeholder for an image that cannot be decoded."""
    picture = PIL.Image.new("RGB", (_TILE // 2, _TILE // 2), "#eeeeee")
    for line in ((0, 0, *picture.size), (0, picture.height, picture.width, 0)):
        ImageDraw.Draw(picture).line(line, "red", 5)
    return picture


def _scaled(image: Array) -> PIL.Image.Image:
    """Scale `[H, W, C]` to fit a cell."""
    image = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
    if image.dtype != np.uint8:
        image = _stretched(image.astype(np.float64) / 2)  # Halved, no difference overflows.
    picture = PIL.Image.fromarray(image).convert("RGB")
    scale = _TILE / max(picture.size)
    method = PIL.Image.Resampling.NEAREST if scale > 1 else PIL.Image.Resampling.LANCZOS
    return picture.resize([max(1, round(side * scale)) for side in picture.size], method)


def _stretched(image: Array) -> Array:
    """Stretch values of an unknown range to uint8.

    A least or greatest value that is far from all others marks missing data, and is clipped.
    """
    values = np.unique(image[np.isfinite(image)])
    if len(values) > 2:
        spread = values[-2] - values[1] or np.diff(values).min()
        values = values[abs(values - values.clip(values[1], values[-2])) / 10 <= spread]
    low, high = values[[0, -1]] if len(values) else (0, 0)
    shares = (np.nan_to_num(image, nan=low).clip(low, high) - low) / (high - low or 1)
    return np.rint(shares * 255).astype(np.uint8)  # type: ignore[no-any-return]


def _masked(picture: PIL.Image.Image, mask: Array) -> PIL.Image.Image:
    """Tint a picture by a mask of ids `[H, W]` or of colours `[H, W, 3]`. Zero stays clear."""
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


def _boxed(picture: PIL.Image.Image, boxes: list[pixels.Box]) -> PIL.Image.Image:
    """Draw boxes onto a picture, in one colour for each label."""
    pen, labels = ImageDraw.Draw(picture), list(dict.fromkeys(label for _, label in boxes))
    for corners, label in boxes:
        colour = tuple(_COLOURS[labels.index(label) % len(_COLOURS)].tolist())
        left, right = sorted(x * (picture.width - 1) for x in corners[0::2])
        top, bottom = sorted(y * (picture.height - 1) for y in corners[1::2])
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
        if label:
            corner = left + 2, top
            pen.rectangle(pen.textbbox(corner, f"{label} ", font_size=10), colour)
            pen.text(corner, label, "black", font_size=10)
    return picture


def _square(tiles: list[Tile], first_number: int) -> list[list[Tile]]:
    """Arrange tiles in a roughly square grid. A tile without a caption gets its record number."""
    tiles = [
        (picture, caption or f"#{i}") for i, (picture, caption) in enumerate(tiles, first_number)
    ]
    columns = math.ceil(math.sqrt(len(tiles)))
    return [tiles[first : first + columns] for first in range(0, len(tiles), columns)]


def _draw(rows: list[list[Tile]]) -> PIL.Image.Image:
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
