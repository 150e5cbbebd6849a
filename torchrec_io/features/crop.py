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

    def _aligned(self, sizes: Array, leaders: Array, size: Any, seeds: Seeds) -> list[Array]:
        """Return `_boxes` for images that show the regions of larger ones. Sizes are `[2, n]`."""
        corner, box, *rest = self._boxes(leaders, size, seeds)
        if (sizes != leaders).any():
            near, far = np.array([corner, corner + box]) * sizes * _SUBPIXELS / leaders
            corner = np.floor(near) / _SUBPIXELS
            box = np.ceil(far) / _SUBPIXELS - corner
        return [corner, box, *rest]

    def __repr__(self) -> str:
        kind = type(self)  # Its attributes are the fields' defaults.
        given = [f"{k}={value!r}" for k, value in vars(self).items() if value != getattr(kind, k)]
        return f"Crop.{kind.__name__.removesuffix('Crop').lower()}({', '.join(given)})"

    @abstractmethod
    def _boxes(self, sizes: Array, size: tuple[int, int], seeds: Seeds) -> list[Array]:
        """Return the first columns of the table's `PLACEMENT`, with a pair as `[2, n]`."""


@dataclass(frozen=True, repr=False)
class RandomCrop(Crop):
    scale: tuple[float, float] = _SCALE
    ratio: tuple[float, float] = _RATIO
    flip: bool = False
    group: str | int | None = None

    def _boxes(self, sizes: Array, size: tuple[int, int], seeds: Seeds) -> list[Array]:
        # A resumed run must see the same boxes, so these use no library's generator.
        draws = uniform(hashed(_salts(self.scale, self.ratio, self.group) ^ seeds(), 0))
        shares, slants = draws[:_ATTEMPTS], draws[_ATTEMPTS:-3]
        offsets, coin = draws[-3:-1], draws[-1]

        (least, most), (narrowest, widest) = self.scale, self.ratio
        areas = sizes[0] * sizes[1] * (least + shares * (most - least))  # [attempts, images]
        ratios = np.exp(slants * math.log(widest / narrowest) + math.log(narrowest))
        sides = np.rint(np.sqrt([areas * ratios, areas / ratios]))  # [2, attempts, images]
        fits = ((sides > 0) & (sides <= sizes[:, None])).all(0)
        box = sides[:, fits.argmax(0), np.arange(len(coin))]
        corner = np.floor(offsets * (sizes - box + 1))

        # If no attempt fits, take the largest centred box of an allowed ratio.
        if len(failed := np.flatnonzero(~fits.any(0))):
            nearest = np.clip(sizes[0, failed] / sizes[1, failed], narrowest, widest)
            corner[:, failed], box[:, failed] = _centred(sizes[:, failed], nearest, 1.0)
        return [corner, box, FLIP_LAST * (self.flip & (coin < 0.5))]


@dataclass(frozen=True, repr=False)
class CenterCrop(Crop):
    fraction: float

    def _boxes(self, sizes: Array, size: tuple[int, int], seeds: Seeds) -> list[Array]:
        return _centred(sizes, size[1] / size[0], self.fraction)

    def __repr__(self) -> str:
        return f"Crop.center({self.fraction})"


@dataclass(frozen=True, repr=False)
class FitCrop(Crop):
    scale: tuple[float, float] = (1, 1)
    flip: bool = False
    group: str | int | None = None

    def _boxes(self, sizes: Array, size: tuple[int, int], seeds: Seeds) -> list[Array]:
        least, most = self.scale
        draws = np.zeros((4, sizes.shape[1]))
        if self.flip or least < most or most > 1:  # A letterbox leaves torch's generator alone.
            draws = uniform(hashed(_salts("fit", self.scale, self.group)[:4] ^ seeds(), 0))
        share, corner, coin = draws[0], draws[1:3], draws[3]
        room = np.array([[size[1]], [size[0]]])
        factor = (room / sizes).min(0) * (least + share * (most - least))
        scaled = np.maximum(np.rint(sizes * factor), 1)
        cut = np.rint(corner * np.maximum(scaled - room, 0))
        flip = FLIP_FIRST * (self.flip & (coin < 0.5))
        return [np.zeros_like(sizes), sizes, flip, scaled, cut]


@functools.lru_cache(64)
def _salts(*crop: object) -> Array:
    """Return a column of seeds, one for each random number that a box needs."""
    return hashed(np.arange(2 * _ATTEMPTS + 3), hash64(*crop))[:, None]


def _centred(sizes: Array, ratio: Array | float, fraction: float) -> list[Array]:
    largest = np.minimum(sizes, [sizes[1] * ratio, sizes[0] / ratio])
    box = np.maximum(np.rint(largest * fraction), 1)
    return [(sizes - box) // 2, box]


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
