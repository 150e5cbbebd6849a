"""`Crop`, which chooses the part of an image to keep."""

import functools
import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codec.images.table import FLIP_FIRST, FLIP_LAST
from ..codec.interface import Array
from .seeds import Seeds, hash64, hashed, uniform

_SCALE, _RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_ATTEMPTS = 10
_MAX_FACTOR = 16  # Pillow enlarges all of an image before it cuts, so percentages would take GBs.
_SUBPIXELS = 32  # Pillow holds a box as float32, which has room for these even in a draft.


class Crop(ABC):
    """The part of an image that an `Image` shows. Make one with `random`, `center` or `fit`.

    Examples:
        >>> features = {"photo": tio.Image(size=4, crop=tio.Crop.random(flip=True))}
        >>> tio.TFRecordDataset("train.tfrecord", features)[0]["photo"].shape
        torch.Size([3, 4, 4])
    """

    @staticmethod
    def random(
        scale: tuple[float, float] = _SCALE,
        ratio: tuple[float, float] = _RATIO,
        *,
        flip: bool = False,
        group: str | int | None = None,
    ) -> "Crop":
        """A random box, drawn as torchvision's `RandomResizedCrop` draws it.

        Within one sample, equal crops make the same draw, so an image and its mask stay aligned.

        Args:
            scale: The range of the box's area, as a share of the image's: by default 0.08 to 1.
            ratio: The range of its width over its height: by default 3/4 to 4/3.
            flip: Mirrors half of the boxes, left to right.
            group: Crops in different groups draw separately.
        """
        scale, ratio = _range("scale", scale), _range("ratio", ratio)
        if ratio[0] == 0:
            raise ValueError(f"ratio must be above 0, not {ratio}.")
        return RandomCrop(scale, ratio, bool(flip), _group(group))

    @staticmethod
    def center(fraction: float = 1.0) -> "Crop":
        """The largest centred box of `size`'s proportions, times `fraction` on each side."""
        if not (isinstance(fraction, numbers.Real) and 0 < float(fraction) <= 1):
            raise ValueError(f"fraction must be above 0 and at most 1, not {fraction!r}.")
        return CenterCrop(float(fraction))

    @staticmethod
    def fit(
        scale: tuple[float, float] = (1, 1), *, flip: bool = False, group: str | int | None = None
    ) -> "Crop":
        """A resize that keeps the proportions: a letterbox or, with `scale`, large-scale jitter.

        A side that comes out too long is cut at a random offset. One that is too short is filled,
        at the bottom or the right, with the `Image`'s `fill`.

        Args:
            scale: The range of a factor on the size at which the image just fits.
            flip: First mirrors half of the images, left to right.
            group: Crops in different groups draw separately.
        """
        if (scale := _range("scale", scale))[1] > _MAX_FACTOR:
            raise ValueError(f"scale holds factors up to {_MAX_FACTOR}, as (0.1, 2), not {scale}.")
        return FitCrop(scale, bool(flip), _group(group))

    def _aligned(self, sizes: Array, leaders: Array, size: tuple[int, int], seeds: Seeds) -> Array:
        """Return `_boxes` for images that show the regions of larger ones. Sizes are `[2, n]`."""
        boxes = self._boxes(leaders[0], leaders[1], size, seeds)
        if (sizes != leaders).any():
            corners = np.array([boxes[:2], boxes[:2] + boxes[2:4]])
            fine = corners * sizes * _SUBPIXELS / leaders
            near, far = np.floor(fine[0]) / _SUBPIXELS, np.ceil(fine[1]) / _SUBPIXELS
            boxes[:2], boxes[2:4] = near, far - near
        return boxes

    def __repr__(self) -> str:
        kind = type(self)  # Its attributes are the fields' defaults.
        given = [f"{k}={value!r}" for k, value in vars(self).items() if value != getattr(kind, k)]
        return f"Crop.{kind.__name__.removesuffix('Crop').lower()}({', '.join(given)})"

    @abstractmethod
    def _boxes(self, widths: Array, heights: Array, size: tuple[int, int], seeds: Seeds) -> Array:
        """Return the first five rows of the table's `PLACEMENT`, or all, for each image."""


@dataclass(frozen=True, repr=False)
class RandomCrop(Crop):
    scale: tuple[float, float] = _SCALE
    ratio: tuple[float, float] = _RATIO
    flip: bool = False
    group: str | int | None = None

    def _boxes(self, widths: Array, heights: Array, size: tuple[int, int], seeds: Seeds) -> Array:
        # A resumed run must see the same boxes, so these use no library's generator.
        draws = uniform(hashed(_salts(self.scale, self.ratio, self.group) ^ seeds(), 0))
        shares, slants = draws[:_ATTEMPTS], draws[_ATTEMPTS:-3]
        corner, coin = draws[-3:-1], draws[-1]

        (least, most), (narrowest, widest) = self.scale, self.ratio
        whole = np.array([widths, heights], float)
        areas = whole[0] * whole[1] * (least + shares * (most - least))  # [attempts, images]
        ratios = np.exp(slants * math.log(widest / narrowest) + math.log(narrowest))
        sides = np.rint(np.sqrt([areas * ratios, areas / ratios]))  # [2, attempts, images]
        fits = ((sides > 0) & (sides <= whole[:, None])).all(0)
        boxes = np.empty((5, len(widths)))
        boxes[2:4] = sides[:, fits.argmax(0), np.arange(len(widths))]
        boxes[:2] = np.floor(corner * (whole - boxes[2:4] + 1))
        boxes[4] = FLIP_LAST * (self.flip & (coin < 0.5))

        # If no attempt fits, take the largest centred box of an allowed ratio.
        if len(failed := np.flatnonzero(~fits.any(0))):
            widths, heights = widths[failed], heights[failed]
            nearest = np.clip(widths / heights, narrowest, widest)
            boxes[:4, failed] = _centred(widths, heights, nearest, 1.0)
        return boxes


@dataclass(frozen=True, repr=False)
class CenterCrop(Crop):
    fraction: float

    def _boxes(self, widths: Array, heights: Array, size: tuple[int, int], seeds: Seeds) -> Array:
        boxes = _centred(widths, heights, size[1] / size[0], self.fraction)
        return np.vstack([*boxes, np.zeros(len(widths))])

    def __repr__(self) -> str:
        return f"Crop.center({self.fraction})"


@dataclass(frozen=True, repr=False)
class FitCrop(Crop):
    scale: tuple[float, float] = (1, 1)
    flip: bool = False
    group: str | int | None = None

    def _boxes(self, widths: Array, heights: Array, size: tuple[int, int], seeds: Seeds) -> Array:
        least, most = self.scale
        draws = np.zeros((4, len(widths)))
        if self.flip or least < most or most > 1:  # A letterbox leaves torch's generator alone.
            draws = uniform(hashed(_salts("fit", self.scale, self.group)[:4] ^ seeds(), 0))
        share, corner, coin = draws[0], draws[1:3], draws[3]
        whole, room = np.array([widths, heights]), np.array([[size[1]], [size[0]]])
        factor = (room / whole).min(0) * (least + share * (most - least))
        scaled = np.maximum(np.rint(whole * factor), 1)
        cut = np.rint(corner * np.maximum(scaled - room, 0))
        flip = FLIP_FIRST * (self.flip & (coin < 0.5))
        return np.vstack([np.zeros_like(whole), whole, flip, scaled, cut])


@functools.lru_cache(64)
def _salts(*crop: object) -> Array:
    """Return a column of seeds, one for each random number that a box needs."""
    return hashed(np.arange(2 * _ATTEMPTS + 3), hash64(*crop))[:, None]


def _centred(widths: Array, heights: Array, ratio: Array | float, fraction: float) -> list[Array]:
    w = np.maximum(np.rint(np.minimum(widths, heights * ratio) * fraction), 1)
    h = np.maximum(np.rint(np.minimum(heights, widths / ratio) * fraction), 1)
    return [(widths - w) // 2, (heights - h) // 2, w, h]


def _group(group: Any) -> str | int | None:
    if not isinstance(group, str | numbers.Integral | None):
        raise TypeError(f"group must be a string or an integer, not {group!r}.")
    return int(group) if isinstance(group, numbers.Integral) else group


def _range(name: str, value: Any) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (0 <= low <= high and 0 < high < math.inf):
        raise ValueError(f"{name} must be (low, high), two positive numbers, not {value!r}.")
    return low, high
