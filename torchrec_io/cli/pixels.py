"""Finding pixels in records without specs: images, raw arrays, and their boxes and masks.

Pixels may be encoded, a serialized tensor, or raw. The shape and dtype of raw ones are guessed from
their size and from other features.
"""

import math
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from ..codec.interface import Array, Kind
from ..features import dtypes, explain
from ..features.contents import Shapes, image_header
from ..features.image import Image
from ..features.tensor import SerializedTensor
from ..records.records import Records
from .data import BARE, Record, decode, label_text

_DTYPE_OF_WIDTH = {1: "uint8", 2: "float16", 4: "float32", 8: "float64"}

MASK_NAME = re.compile(r"mask|segm|annotation|trimap|label", re.IGNORECASE)
_BOXES = re.compile(r"(b?box|b?boxes)$", re.IGNORECASE)
_CORNERS = re.compile(r"(.*)x(_?)min(s?)")
_MAX_NORMALISED = 1.5  # Coordinates up to this are fractions of the image. Some overshoot a little.

Layout = tuple[str, tuple[int, ...]]
"""A raw array's dtype and shape."""
Box = tuple[list[float], str]
"""A box's x0, y0, x1 and y1, as fractions of the image's size; and its label."""


def extract(record: Record, name: str, args: Namespace, is_encoded: bool) -> Array | None:
    """Return the feature `name` as pixels `[H, W, C]`, or None if it is missing or empty."""
    if BARE in record.features and name != BARE:
        raise ValueError("the record is no Example, so it has no features to show.")
    kind, values = record.get(name)
    if not values or values[0] == b"":
        return None
    if kind is not Kind.BYTES:
        side = math.isqrt(len(values))
        shape = _shape(record, name, args) or ([side, side] if side >= 8 else [])
        return _as_picture(np.array(list(values)), shape, name)
    # Some writers store each byte as a value of its own.
    blob = np.frombuffer(b"".join(values) if len(values[0]) == 1 else values[0], np.uint8)
    if not args.dtype and not args.shape:
        if is_encoded:
            return _decoded(values[0], name)
        with suppress(ValueError):
            if isinstance(array := SerializedTensor()._decode_one(blob), np.ndarray):
                return _as_picture(array, list(array.shape), name)
    shape = _shape(record, name, args)
    dtype, guessed = _raw_layout(len(blob), shape) or ("uint8", shape)
    if args.dtype:
        dtype, guessed = dtypes.name_of(args.dtype), [*shape, -1] if len(shape) == 2 else shape
    if len(blob) % dtypes.DTYPES[dtype].itemsize:
        raise ValueError(f"{name!r} has {len(blob):,} bytes, which are no {dtype} values.")
    return _as_picture(blob.view(dtypes.DTYPES[dtype]), list(guessed), name)


def _decoded(value: bytes, name: str, mode: str = "RGB") -> Array:
    header = image_header(value)
    # Depth maps would be black in 8 bits.
    spec = Image("I;16" if header and header.mode.startswith("I;16") else mode)
    try:
        return spec._decode_one(np.frombuffer(value, np.uint8)).transpose(1, 2, 0)
    except ValueError as error:
        subject = None if name == BARE else (name, False)
        raise ValueError(explain.about(subject, str(error))) from None


def _shape(record: Record, name: str, args: Namespace) -> list[int]:
    integers = record.integers
    if not args.shape:
        return _guess_shape(name, integers)[0]
    parts = re.split("x" if re.fullmatch(r"[\dx]+", args.shape) else ",", args.shape)
    try:
        return [dim for part in parts for dim in integers.get(part.strip()) or [int(part)]]
    except ValueError:
        raise ValueError(f"--shape takes sizes, or the names {list(integers)}.") from None


def _as_picture(array: Array, shape: list[int], name: str) -> Array:
    if len(shape) in (2, 3) and array.size:
        with suppress(ValueError):
            pixels = np.atleast_3d(dtypes.numbers(array).real.reshape(shape))
            is_planar = pixels.shape[0] in (1, 3) and pixels.shape[2] > 4
            return pixels.transpose(1, 2, 0) if is_planar else pixels
    raise ValueError(
        f"{name!r} is no image that can be decoded, and its {array.size:,} values do not make "
        f"a picture of shape {tuple(shape)}. Describe raw pixels with --shape and --dtype."
    )


def _guess_shape(key: str, integers: Mapping[str, Sequence[int]]) -> tuple[list[int], list[str]]:
    """Return the likely shape of the feature `key`, and the integer features that give it."""
    folder = key[: key.rfind("/") + 1]
    for prefix in (f"{key}/", f"{key}_", folder, ""):
        depth = [name for name in ("depth", "channels") if integers.get(prefix + name)][:1]
        for parts in (["shape"], ["height", "width", *depth], ["rows", "cols", *depth]):
            names = [prefix + part for part in parts]
            if all(map(integers.get, names)):
                return [dim for name in names for dim in integers[name]], names
    return [], []


def _raw_layout(size: int, shape: Sequence[int]) -> Layout | None:
    """Return a dtype and shape that account for `size` bytes, adding colour channels if need be."""
    count = math.prod(shape)
    if not shape or min(shape) <= 0 or size % count:
        return None
    if (width := size // count) in _DTYPE_OF_WIDTH:
        return _DTYPE_OF_WIDTH[width], tuple(shape)
    if len(shape) == 2 and width % 3 == 0 and width // 3 in _DTYPE_OF_WIDTH:
        return _DTYPE_OF_WIDTH[width // 3], (*shape, 3)
    return None


class RawGuesses:
    """The layouts that the first record suggests, for as long as each other one agrees."""

    def __init__(self) -> None:
        self._is_first = True
        self._guesses: dict[str, tuple[str, list[str], Shapes]] = {}
        """By key: the dtype, the features that give the shape, and the shapes so far."""

    def add(self, records: Records) -> None:
        for record in decode(records):
            if not (self._is_first or self._guesses):
                return
            integers = record.integers
            for key in list(record.features if self._is_first else self._guesses):
                dims, names = _guess_shape(key, integers)
                layouts = {_raw_layout(len(value), dims) for value in record.get(key).blobs}
                if not all(self._agrees(key, names, layout) for layout in layouts):
                    self._guesses.pop(key, None)
            self._is_first = False

    def _agrees(self, key: str, names: list[str], layout: Layout | None) -> bool:
        if layout is None:
            return False
        dtype, sources, shapes = self._guesses.setdefault(key, (layout[0], names, Shapes()))
        shapes.add(layout[1])
        return (dtype, sources) == (layout[0], names) and shapes.common is not None

    def describe(self, key: str) -> str | None:
        if key not in self._guesses:
            return None
        dtype, names, shapes = self._guesses[key]
        return f"raw arrays, perhaps {dtype} {shapes.common}, by {', '.join(names)}"


def boxes(record: Record, size: tuple[int, ...], class_names: dict[str, list[str]]) -> list[Box]:
    """Read the Object Detection API's four lists, or TFDS's rows of ymin, xmin, ymax, xmax."""
    numbers = {n: list(f.values) for n, f in record.features.items() if f.kind is not Kind.BYTES}
    result = []
    for name, values in numbers.items():
        if match := _CORNERS.fullmatch(name):
            sides = [("x", "min"), ("y", "min"), ("x", "max"), ("y", "max")]
            lists = [numbers.get(f"{match[1]}{x}{match[2]}{end}{match[3]}", []) for x, end in sides]
            if any(len(each) != len(values) for each in lists):
                continue
            corners = np.array(lists, float).T
            if corners.max(initial=0) > _MAX_NORMALISED:
                corners /= [size[1], size[0]] * 2
        elif _BOXES.search(name) and len(values) % 4 == 0 and max([0, *values]) <= _MAX_NORMALISED:
            corners = np.array(values, float).reshape(-1, 4)[:, [1, 0, 3, 2]]
        else:
            continue
        labels = _labels(record, name, len(corners), class_names)
        for row, label in zip(corners, labels, strict=True):
            if np.isfinite(row).all():
                result.append((row.clip(0, 1).tolist(), label))
    return result


def _labels(record: Record, name: str, count: int, class_names: dict[str, list[str]]) -> list[str]:
    """Return a label for each box, from the class feature whose name is nearest to `name`."""
    parts = name.split("/")
    for depth in reversed(range(len(parts))):
        group = "".join(f"{part}/" for part in parts[:depth])
        for pattern in ("class/text|class_name", "label|class|category|type"):
            for other, (_, values) in record.features.items():
                is_near = other.startswith(group) and len(values) == count
                if is_near and re.search(pattern, other.removeprefix(group)):
                    return [label_text(other, value, class_names) for value in values]
    return [""] * count


def find_mask(record: Record, image: str) -> str | None:
    """Return the name of the mask feature for the feature `image`, if there is one."""
    # An image that is itself a mask of ids would be nearly black, so it is its own mask.
    for name in [image] if MASK_NAME.search(image) else filter(MASK_NAME.search, record.features):
        header = record.get(name).image_header()
        if header and (name != image or header.format == "PNG"):
            return name
    return None


def mask(record: Record, name: str, size: tuple[int, ...]) -> Array | None:
    """Return a mask of ids `[H, W]` or colours `[H, W, 3]`. Several values are one per instance."""
    kind, values = record.get(name)
    if not values or values[0] == b"":
        return None
    if kind is not Kind.BYTES:
        return _raw(np.array(list(values)), size, name)
    layers = [_layer(value, size, name) for value in values]
    if len(layers) == 1:
        return layers[0]
    ids = np.zeros(layers[0].shape[:2], np.int64)
    for number, layer in enumerate(layers):
        if layer.shape[:2] != ids.shape:
            raise ValueError(f"the masks in {name!r} differ in size.")
        ids[np.atleast_3d(layer).any(axis=2)] = number % 254 + 1
    return ids


def _layer(value: bytes, size: tuple[int, ...], name: str) -> Array:
    if (header := image_header(value)) is None:
        return _raw(np.frombuffer(value, np.uint8), size, name)
    layer = _decoded(value, name, "P" if header.mode in ("1", "L", "P") else "RGB")
    return layer[..., 0] if (layer == layer[..., :1]).all() else layer


def _raw(values: Array, size: tuple[int, ...], name: str) -> Array:
    if values.size != size[0] * size[1]:
        raise ValueError(f"the mask {name!r} is no image, nor a value for each pixel.")
    return np.nan_to_num(values).round().astype(np.int64).reshape(size[:2])
