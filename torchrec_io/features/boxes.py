"""Labels that follow an image's crop, resize and flip, and the stored boxes that ought to."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from ..codec.interface import Array, Column, Kind, Misfit
from ..errors import printable, warn
from .fields import Field
from .sequences import VarLen, check_equally_long, count_items
from .spec import Context, Spec, derived
from .values import Flat, Values, offsets_of, owner

# Where x0, y0, x1 and y1 are stored.
_ORDERS = {"yxyx": [1, 0, 3, 2], "xyxy": [0, 1, 2, 3], "xywh": [0, 1, 2, 3]}
MAX_NORMALIZED = 2  # Real boxes do reach a little beyond their image.
_SIDES = ("ymin", "xmin", "ymax", "xmax")
_SIDE = re.compile(rf"((?:.*/)?bbox/)(?:{'|'.join(_SIDES)})")


@dataclass(frozen=True, eq=False, repr=False)
class Boxes(VarLen):
    """Bounding boxes, as float32 `[n, 4]`: `x0, y0, x1, y1` in the pixels of a sample's image.

    They are clipped to the part that shows the picture. A box outside it has no area, and is kept,
    so that other lists stay aligned. A batch is a `Ragged`. Missing is empty.

    Args:
        image: The name of the `Image` in `features` that the boxes lie in.
        key: The name in the file of one `float_list` with four numbers for each box; or the names
            of four lists, in the order of `order`.
        order: How a box is stored: "yxyx", "xyxy", or "xywh" for a corner, a width and a height.
        normalized: Whether the stored numbers are shares of the image's sides, and not pixels.
        pad: Makes a batch `[B, longest, 4]`, padded with this value.

    Examples:
        >>> stored = {"photo": tio.Image(), "box": tio.VarLen("float32")}
        >>> with tio.TFRecordWriter("boxes", stored) as writer:
        ...     writer.write({"photo": torch.zeros(3, 50, 100), "box": [0, 0.5, 1, 0.75]})
        >>> features = {"photo": tio.Image(size=8, crop=tio.Crop.fit()), "box": tio.Boxes("photo")}
        >>> tio.TFRecordDataset("boxes", features)[0]["box"]
        tensor([[4., 0., 6., 4.]])
    """

    image: str
    _: KW_ONLY
    key: Any = None
    order: str = "yxyx"
    normalized: bool = True
    dtype: Any = field(default="float32", init=False)
    shape: Any = field(default=(4,), init=False)

    _follows = derived(lambda self: self.image)
    _keys = derived(lambda self: self.key if isinstance(self.key, tuple) else ())
    _step = derived(lambda self: StepBox(self))
    _step_width = derived(lambda self: 1 if self._keys else 4)

    def __post_init__(self) -> None:
        _check_image_name(self)
        if self.order not in tuple(_ORDERS):
            raise ValueError(f"order is one of {', '.join(_ORDERS)}, not {self.order!r}.")
        if isinstance(self.key, Sequence) and not isinstance(self.key, str):
            self._set("key", tuple(self.key))
            if not all(isinstance(key, str) for key in self.key) or len(self.key) != 4:
                raise ValueError(f"key is one name, or a list of four, not {list(self.key)}.")
        super().__post_init__()

    def _decode(self, column: Column, context: Context) -> Flat:
        stored, counts = self._stored(column, context.others)
        self._check_coordinates(stored, counts)
        corners = stored[:, _ORDERS[self.order]].astype(np.float64).reshape(-1, 2, 2)
        if self.order == "xywh":
            corners[:, 1] += corners[:, 0]
        placed = _placements(context, self.normalized).repeat(counts, axis=0)
        scale, shift, shown = np.split(placed, 3, axis=1)
        corners = np.sort(corners * scale + shift, axis=1).clip(0, shown)  # A flip swaps the sides.
        boxes = context.allocate((len(corners), 4), np.dtype(np.float32))
        boxes[...] = corners.reshape(-1, 4)
        return Flat(boxes, offsets_of(counts))

    def _check_coordinates(self, stored: Array, counts: Array) -> None:
        is_sound = abs(stored) <= MAX_NORMALIZED if self.normalized else np.isfinite(stored)
        if is_sound.all():
            return
        box, side = np.argwhere(~is_sound)[0]
        row, value = owner(counts, box), stored[box, side]
        if not np.isfinite(value):  # No spec would read it, so `on_error` may pass over it.
            raise Misfit(row, f"has a box with the coordinate {value}.", undecodable=True)
        raise Misfit(
            row,
            f"has a box with the coordinate {value:g}, but normalized ones are from 0 to 1. If "
            "they are pixels, give Boxes normalized=False.",
        )

    def _stored(self, column: Column, others: Sequence[Column]) -> tuple[Array, Array]:
        """Return the `[n, 4]` numbers as they are stored, and how many boxes each row has."""
        if self._keys:
            lists = [column, *others]
            check_equally_long(self._keys, [each.counts for each in lists], "values")
            return np.stack([each.values for each in lists], axis=1), column.counts
        advice = "If each side has a list of its own, name all four in key=."
        counts = count_items("Boxes", column.counts, 4, advice)
        return column.values.reshape(-1, 4), counts


@dataclass(frozen=True, eq=False, repr=False)
class StepBox(Spec):
    """One step of a `Boxes` that has a box for each step of an episode."""

    spec: Boxes

    _kind = Kind.FLOAT
    _stacks = True
    _dtype, _shape = "float32", (4,)

    def _decode(self, column: Column, context: Context) -> Values:
        return self.spec._decode(column, context).values


@dataclass(frozen=True, eq=False, repr=False)
class Geometry(Spec):
    """The float32 `[3, 3]` matrix that takes a stored point `(x, y, 1)` to a sample's pixels.

    A pixel's corners are whole numbers. The matrix moves keypoints and camera intrinsics, and its
    inverse takes predictions back to the stored image. It reads nothing from the record.

    Args:
        image: The name of an `Image` in `features`.
        normalized: Whether stored points are shares of the image's sides, and not pixels.

    Examples:
        >>> features = {"photo": tio.Image(size=4), "matrix": tio.Geometry("photo")}
        >>> matrix = tio.TFRecordDataset("train.tfrecord", features)[0]["matrix"]
        >>> matrix @ torch.tensor([1, 0.25, 1])
        tensor([4., 1., 1.])
    """

    image: str
    _: KW_ONLY
    normalized: bool = True

    _kind = Kind.INT64
    _stacks = True
    _is_stored = False
    _dtype, _shape = "float32", (3, 3)
    _follows = derived(lambda self: self.image)

    def __post_init__(self) -> None:
        _check_image_name(self)
        super().__post_init__()

    def _decode(self, column: Column, context: Context) -> Values:
        placed = _placements(context, self.normalized)
        matrices = context.allocate((len(placed), 3, 3), np.dtype(np.float32))
        matrices[...] = np.eye(3)
        matrices[:, [0, 1], [0, 1]], matrices[:, :2, 2] = placed[:, 0], placed[:, 1]
        return matrices


def _check_image_name(spec: Boxes | Geometry) -> None:
    if not isinstance(spec.image, str):
        raise TypeError(
            f"{type(spec).__name__} takes the name that an Image has in features, not "
            f"{spec.image!r}."
        )


def _placements(context: Context, normalized: bool) -> Array:
    """Return `[rows, 3, 2]`: the scale, shift and shown size of each row's image, in x and y."""
    view = context.view
    assert view is not None
    jobs = view.jobs
    scale = jobs["scaled"] / jobs["box"]
    shift = -jobs["corner"] * scale
    is_flipped = jobs["flip"] != 0
    scale[is_flipped, 0] *= -1
    shift[is_flipped, 0] = (jobs["scaled"] - shift)[is_flipped, 0]
    if normalized:
        scale *= jobs["size"]
    table = np.stack([scale, shift - jobs["cut"], jobs["shown"]], axis=1)
    table = np.concatenate([table, [[(1, 1), (0, 0), (0, 0)]]])  # Last, for a missing image.

    firsts, ends = (view.owners.searchsorted(context.owners, side) for side in ("left", "right"))
    changes = offsets_of(abs(np.diff(table, axis=0)).max(axis=(1, 2)) > 1e-3)
    is_mixed = (firsts < ends) & (changes[ends - 1] > changes[firsts])
    if is_mixed.any() and view.misfit is None:
        raise Misfit(
            int(is_mixed.argmax()),
            "follows a list of images that differ in size, and so are not placed alike. Name an "
            "Image that is one picture.",
        )
    return table[np.where(firsts < ends, firsts, -1)]


Recognise = Callable[[str, str], Boxes | None]
"""Given a key and an image's name, returns the spec for the boxes that the key is part of."""


def object_detection_api(key: str, image: str) -> Boxes | None:
    """Recognise the Object Detection API's lists, such as "image/object/bbox/xmin"."""
    found = _SIDE.fullmatch(key)
    return found and Boxes(image, key=[found[1] + side for side in _SIDES])


def warn_if_left_behind(fields: Collection[Field], recognise: Recognise) -> None:
    """Warn, once, if boxes are read as plain numbers beside a crop, and nothing moves them."""
    cropped = [each.name for each in fields if each.spec._is_image and each.spec._image.crop]
    if not cropped or any(isinstance(each.spec, Geometry) for each in fields):
        return
    moved = {key.name for each in fields if each.spec._follows for key in each.keys}
    for each in fields:
        if each.key not in moved and (boxes := recognise(each.key, cropped[0])):
            message = (
                f'Feature "{each.name}" holds box coordinates, which as plain numbers do not '
                f'follow the crop of "{cropped[0]}". Read them with {boxes!r}, or move them '
                "yourself with Geometry."
            )
            warn(printable(message))
            return
