"""Finding the bounding boxes and segmentation masks that `show` draws over an image."""

import re
from typing import NamedTuple

import numpy as np

from ..codec.interface import Array, Kind
from ..features.contents import image_header
from ..features.image import Image
from .record import Record, label_text

_MASK = re.compile(r"mask|segm|annotation|trimap|label", re.IGNORECASE)
_BOXES = re.compile(r"(b?box|b?boxes)$", re.IGNORECASE)
_CORNERS = re.compile(r"(.*)x(_?)min(s?)")
_MAX_NORMALISED = 1.5  # Coordinates up to this are fractions of the image. Some overshoot a little.


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    """The four edges are fractions of the image's size."""
    label: str


def is_named_as_mask(name: str) -> bool:
    return bool(_MASK.search(name))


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
        elif (
            _BOXES.search(name)
            and len(values) % 4 == 0
            and max(values, default=0) <= _MAX_NORMALISED
        ):
            corners = np.array(values, float).reshape(-1, 4)[:, [1, 0, 3, 2]]
        else:
            continue
        labels = _labels(record, name, len(corners), class_names)
        for row, label in zip(corners, labels, strict=True):
            if np.isfinite(row).all():
                left, top, right, bottom = row.clip(0, 1).tolist()
                result.append(Box(left, top, right, bottom, label))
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
    for name in [image] if is_named_as_mask(image) else filter(is_named_as_mask, record.features):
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
    blob = np.frombuffer(value, np.uint8)
    if (header := image_header(value)) is None:
        return _raw(blob, size, name)
    mode = "P" if header.mode in ("1", "L", "P") else "I;16" if "16" in header.mode else "RGB"
    try:
        planes = Image(mode)._decode_one(blob)
    except ValueError as error:
        raise ValueError(f"the mask {name!r} {error}") from None
    return planes[0] if (planes == planes[0]).all() else planes.transpose(1, 2, 0)


def _raw(values: Array, size: tuple[int, ...], name: str) -> Array:
    if values.size != size[0] * size[1]:
        raise ValueError(f"the mask {name!r} is no image, nor a value for each pixel.")
    return np.nan_to_num(values).round().astype(np.int64).reshape(size[:2])
