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
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ..codec.interface import Array, Kind
from ..errors import FeatureError, printable
from ..features import dtypes, explain
from ..features.contents import image_header
from ..features.image import Image
from ..features.infer import read_all
from ..features.tensor import SerializedTensor
from ..storage.locate import locate
from ..storage.patterns import resolve
from . import guess, record, sheet
from .command import OK, counted, positive

_JUDGED = 16  # So many records decide which feature is the image.
_BARE = "the record"  # Stands for the feature of a record that is no Example.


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
    shards = resolve(args.files, args.storage_options)
    places: list[str] = []
    found: list[record.Record] = []
    for records in read_all(shards, args.count, args.max_record_bytes):
        places += map(records.place, range(len(records)))
        found += (_features(records.payload(i)) for i in range(len(records)))
    if not found:
        raise FeatureError("The files have no records to show.")
    try:
        name = args.feature or _choose_image(found, args)
        label = args.label or next(filter(None, (_choose_label(f, name) for f in found)), None)
        _require(filter(None, (name, label)), found)
    except ValueError as error:
        raise FeatureError(f"{places[0]}: {error}") from None

    tiles, bad = [], []
    for place, each, pixels in zip(places, found, _pictures(found, name, args), strict=True):
        if isinstance(pixels, ValueError):
            bad.append(f"{place}: {pixels}")
        tiles.append((sheet.tile(pixels), _caption(each, label)))
    if len(bad) == len(tiles):
        raise FeatureError(bad[0])
    content = io.BytesIO()
    sheet.draw(tiles).save(content, "PNG")
    locate(args.output).write(content.getvalue())
    return {
        "output": args.output,
        "feature": None if name == _BARE else name,
        "label": label,
        "captions": [caption for _, caption in tiles],
        "bad_images": bad,
    }, OK


def lines(report: Any) -> Iterator[str]:
    bad = report["bad_images"]
    yield from bad
    images = counted(len(report["captions"]) - len(bad), "image")
    feature = "" if report["feature"] is None else f' of "{report["feature"]}"'
    crossed = f", and a cross for {counted(len(bad), 'bad one')}" if bad else ""
    yield f"Drew {images}{feature} in {report['output']}{crossed}"


def _features(payload: bytes) -> record.Record:
    if (found := record.parse(payload)) is None:
        return record.Record({_BARE: record.Feature(Kind.BYTES, [payload])}, {})
    firsts = {name: steps[0] for name, steps in found.lists.items() if steps}
    return record.Record(firsts | found.features, {})


def _names(found: list[record.Record]) -> list[str]:
    return list(dict.fromkeys(name for each in found for name in each.features))


def _require(wanted: Iterable[str], found: list[record.Record]) -> None:
    names = _names(found)
    for name in wanted:
        if name not in names:
            has = "It is no Example" if names == [_BARE] else f"It has: {names}"
            raise ValueError(f"no feature {name!r}. {has}.")


def _is_encoded(found: list[record.Record], name: str) -> bool:
    """Whether the feature holds encoded images. Raw pixels may begin like one, but no more."""
    features = (each.features[name] for each in found if name in each.features)
    return any(kind is Kind.BYTES and blobs and image_header(blobs[0]) for kind, blobs in features)


def _choose_image(found: list[record.Record], args: Namespace) -> str:
    def promise(name: str) -> tuple[bool, ...]:
        kind = next(each.features[name].kind for each in found if name in each.features)
        return not _is_encoded(found, name), kind is not Kind.BYTES, "im" not in name

    names = _names(found)
    for name in sorted(names, key=promise):
        verdicts = [
            not isinstance(pixels, ValueError) and min(pixels.shape[:2]) > 1
            for pixels in _pictures(found[:_JUDGED], name, args)
            if pixels is not None
        ]
        if any(verdicts) and (_is_encoded(found, name) or sum(verdicts) >= len(verdicts) / 2):
            return name
    if names == [_BARE]:
        raise ValueError(
            "the record is no Example, and no image. Describe raw pixels with --shape and --dtype."
        )
    raise ValueError(
        f"none of {names} looks like an image. Name it with --feature, and "
        "describe raw pixels with --shape and --dtype."
    )


def _choose_label(found: record.Record, image_name: str) -> str | None:
    for pattern in ("class/text|class_name", "label|class", "instruction|caption|filename"):
        for name, (_, values) in found.features.items():
            if name != image_name and values and re.search(pattern, name):
                return name
    return None


def _pictures(
    found: list[record.Record], name: str, args: Namespace
) -> Iterator[Array | ValueError | None]:
    """Yield each record's pixels, or what is wrong with them, or None if it has none."""
    is_encoded = not args.dtype and not args.shape and _is_encoded(found, name)
    for each in found:
        try:
            yield _pixels(each, name, args, is_encoded)
        except ValueError as error:
            yield error


def _pixels(found: record.Record, name: str, args: Namespace, is_encoded: bool) -> Array | None:
    """Return `[H, W, C]`, or None if the record has no image there."""
    if _BARE in found.features and name != _BARE:
        raise ValueError("the record is no Example, so it has no features to show.")
    kind, values = found.features.get(name, (None, []))
    if not values or values[0] == b"":
        return None
    if kind is not Kind.BYTES:
        side = math.isqrt(len(values))
        shape = _shape(found, name, args) or ([side, side] if side >= 8 else [])
        return _as_picture(np.array(values), shape, name)
    blob = np.frombuffer(values[0], np.uint8)
    if is_encoded:
        return _decoded(values[0], name)
    if not args.dtype and not args.shape:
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


def _decoded(value: bytes, name: str) -> Array:
    header = image_header(value)
    # Depth maps would be black in 8 bits.
    spec = Image("I;16" if header and header.mode.startswith("I;16") else "RGB")
    try:
        return spec._decode_one(np.frombuffer(value, np.uint8)).transpose(1, 2, 0)
    except ValueError as error:
        subject = None if name == _BARE else (name, False)
        raise ValueError(explain.about(subject, str(error))) from None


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
