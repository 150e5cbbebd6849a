"""Draw an image feature of the first records as a PNG contact sheet.

examples:
  torchrec-io show data/
  torchrec-io show data/ --feature image/encoded --label image/class/text -o sheet.png
  torchrec-io show data/ --feature pixels --dtype float32 --shape height,width,3
"""

import io
import math
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageDraw

from ..codec.interface import Array, Kind
from ..errors import FeatureError, printable
from ..features import dtypes, image
from ..features.infer import read_all
from ..features.tensor import SerializedTensor
from ..storage.locate import locate
from ..storage.patterns import resolve
from . import guess, record
from .command import OK, counted, positive

_TILE, _CAPTION, _MARGIN = 192, 18, 6


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--feature", help="the image feature (default: the first that looks like one)")
    add("--label", help="the feature to caption with (default: one named like a label)")
    add("--shape", help="of raw pixels: sizes or integer features, with commas between")
    add("--dtype", help="of raw pixels (default: from their size)")
    add("-n", "--count", type=positive, default=16, help="records (default: 16)")
    add("-o", "--output", default="contact-sheet.png", help="default: contact-sheet.png")


def run(args: Namespace) -> tuple[Any, int]:
    if not args.output.lower().endswith(".png"):
        raise ValueError(f"The output must be a .png file, not {args.output}.")
    name, label = args.feature, args.label
    tiles: list[tuple[PIL.Image.Image | None, str]] = []
    shards = resolve(args.files, args.storage_options)
    for records in read_all(shards, args.count, args.max_record_bytes):
        for i in range(len(records)):
            try:
                found = _features(records.payload(i))
                name = name or _choose_image(found, args)
                label = label or _choose_label(found, name)
                for wanted in (name, label) if not tiles else ():
                    if wanted and wanted not in found.features:
                        raise ValueError(f"no feature {wanted!r}. It has: {list(found.features)}.")
                tiles.append((_tile(found, name, args), _caption(found, label)))
            except ValueError as error:
                raise FeatureError(f"{records.place(i)}: {error}") from None
    if not tiles:
        raise FeatureError("The files have no records to show.")
    content = io.BytesIO()
    _sheet(tiles).save(content, "PNG")
    locate(args.output).write(content.getvalue())
    captions = [caption for _, caption in tiles]
    return {"output": args.output, "feature": name, "label": label, "captions": captions}, OK


def lines(report: Any) -> Iterator[str]:
    images = counted(len(report["captions"]), "image")
    yield f'Drew {images} of "{report["feature"]}" in {report["output"]}'


def _features(payload: bytes) -> record.Record:
    if (found := record.parse(payload)) is None:
        raise ValueError("the record is no Example, so it has no features to show.")
    firsts = {name: steps[0] for name, steps in found.lists.items() if steps}
    return record.Record(firsts | found.features, {})


def _choose_image(found: record.Record, args: Namespace) -> str:
    def promise(name: str) -> tuple[bool, ...]:
        kind, values = found.features[name]
        is_encoded = kind is Kind.BYTES and bool(values and image.format_of(values[0]))
        return not is_encoded, kind is not Kind.BYTES, "im" not in name

    for name in sorted(found.features, key=promise):
        with suppress(ValueError):
            if (pixels := _pixels(found, name, args)) is not None and min(pixels.shape[:2]) > 1:
                return name
    raise ValueError(
        f"none of {list(found.features)} looks like an image. Name it with --feature, and "
        "describe raw pixels with --shape and --dtype."
    )


def _choose_label(found: record.Record, image_name: str) -> str | None:
    for pattern in ("class/text|class_name", "label|class", "instruction|caption|filename"):
        for name, (_, values) in found.features.items():
            if name != image_name and values and re.search(pattern, name):
                return name
    return None


def _pixels(found: record.Record, name: str, args: Namespace) -> Array | None:
    """Return `[H, W, C]`, or None if the record has no image there."""
    kind, values = found.features.get(name, (None, []))
    if not values or values[0] == b"":
        return None
    if kind is not Kind.BYTES:
        side = math.isqrt(len(values))
        shape = _shape(found, name, args) or ([side, side] if side >= 8 else [])
        return _as_picture(np.array(values), shape, name)
    blob = np.frombuffer(values[0], np.uint8)
    if not args.dtype and not args.shape:
        if image.format_of(values[0]):
            with suppress(ValueError):  # Raw pixels can begin like an image.
                with image.opened(values[0]) as header:  # Depth maps would be black in 8 bits.
                    mode = "I;16" if header.mode.startswith("I;16") else "RGB"
                return image.Image(mode)._decode_one(blob).transpose(1, 2, 0)
        with suppress(ValueError):
            if isinstance(array := SerializedTensor()._decode_one(blob), np.ndarray):
                return _as_picture(array, list(array.shape), name)
    shape = _shape(found, name, args)
    dtype, guessed = guess.raw_layout(len(blob), shape) or ("uint8", shape)
    if args.dtype:
        dtype, guessed = dtypes.name_of(args.dtype), [*shape, -1] if len(shape) == 2 else shape
    if len(blob) % dtypes.DTYPES[dtype].itemsize:
        raise ValueError(f"{name!r} has {len(blob):,} bytes, which are no {dtype} values.")
    return _as_picture(blob.view(dtypes.DTYPES[dtype]), list(guessed), name)


def _shape(found: record.Record, name: str, args: Namespace) -> list[int]:
    integers = found.integers
    if not args.shape:
        return [dim for other in guess.shape_features(name, integers) for dim in integers[other]]
    parts = re.split("x" if re.fullmatch(r"[\dx]+", args.shape) else ",", args.shape)
    try:
        return [dim for part in parts for dim in integers.get(part.strip()) or [int(part)]]
    except ValueError:
        raise ValueError(f"--shape takes sizes, or the names {list(integers)}.") from None


def _as_picture(array: Array, shape: list[int], name: str) -> Array:
    try:
        if len(shape) not in (2, 3) or not array.size:
            raise ValueError
        pixels = np.atleast_3d(dtypes.numbers(array).real.reshape(shape))
    except ValueError:
        raise ValueError(
            f"{name!r} is no image that can be decoded, and its {array.size:,} values do not make "
            f"a picture of shape {tuple(shape)}. Describe raw pixels with --shape and --dtype."
        ) from None
    is_planar = pixels.shape[0] in (1, 3) and pixels.shape[2] > 4
    return pixels.transpose(1, 2, 0) if is_planar else pixels


def _tile(found: record.Record, name: str, args: Namespace) -> PIL.Image.Image | None:
    if (pixels := _pixels(found, name, args)) is None:
        return None
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:  # Nothing says what their range is, so stretch it.
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0) / 2
        pixels = np.rint((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).astype(np.uint8)
    picture = PIL.Image.fromarray(pixels).convert("RGB")
    scale = _TILE / max(picture.size)
    method = PIL.Image.Resampling.NEAREST if scale > 1 else PIL.Image.Resampling.LANCZOS
    return picture.resize([max(1, round(side * scale)) for side in picture.size], method)


def _caption(found: record.Record, label: str | None) -> str:
    def text(value: Any) -> str:
        if not isinstance(value, bytes):
            return f"{value:.4g}" if isinstance(value, float) else str(value)
        string = value.decode(errors="surrogateescape")
        if not string.isprintable() and len(value) in (1, 2, 4, 8):  # A number, from tobytes().
            return str(int.from_bytes(value, "little", signed=True))
        return printable(string[:40])

    values = found.features[label].values[:8] if label in found.features else []
    return ", ".join(dict.fromkeys(map(text, values)))


def _sheet(tiles: list[tuple[PIL.Image.Image | None, str]]) -> PIL.Image.Image:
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
