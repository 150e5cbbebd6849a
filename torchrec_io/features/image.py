"""The `Image` spec, which decodes JPEG, PNG and other image files."""

import io
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import PIL.Image

from ..codec import images, memory
from ..codec.images.formats import opened
from ..codec.images.table import FILTERS, Style
from ..codec.interface import Allocate, Array
from . import dtypes
from .blob import Blob
from .crop import Crop
from .seeds import Seeds, seeds_at
from .spec import Context, as_shape, derived, frozen, is_positive
from .values import Flat, Values

_CHANNELS = {"RGB": 3, "RGBA": 4, "L": 1, "LA": 2, "P": 1, None: None}
_CHANNELS |= {"I;16": 1, "LA;16": 2, "RGB;16": 3, "RGBA;16": 4}


@dataclass(frozen=True, eq=False, repr=False)
class Image(Blob):
    """One encoded image, decoded to uint8 `[C, H, W]`. The format is found from the bytes.

    Args:
        mode: "RGB", "RGBA", "L" or "LA", to which other images are converted. None gives as many
            channels as are stored. "P" gives the class ids of a palette or gray image. "I;16"
            (gray), "LA;16", "RGB;16" and "RGBA;16" keep the depth of a 16-bit PNG, as uint16.
        size: Resizes to `(height, width)`, or with one number to a square.
        crop: A `Crop`: the part to show. It needs `size`. Little else of a JPEG is decoded.
        resample: "bilinear" (antialiased; the default), "bicubic", "lanczos", or "nearest" (the
            only one for "P"), each as Pillow defines it.
        channels_last: Gives the same shape, with the strides of `torch.channels_last`.
        draft: Lets a JPEG be decoded at 1/2, 1/4 or 1/8 scale, where that still covers `size`.
        fill: The value, or one for each channel, where `Crop.fit` leaves no picture.
        default: Serves for a missing or empty feature: an encoded image, or pixel values.
        pad: Pads a batch's images with this value, below and to the right, to the largest.
        stack: False makes a batch a list.
        key: The name in the file, if it is not the name in `features`.

    Examples:
        >>> features = {"photo": tio.Image("L", size=(4, 6), crop=tio.Crop.center())}
        >>> tio.TFRecordDataset("train.tfrecord", features)[0]["photo"].shape
        torch.Size([1, 4, 6])
    """

    mode: str | None = "RGB"
    _: KW_ONLY
    size: Any = None
    crop: Crop | None = None
    resample: str | None = None
    channels_last: bool = False
    draft: bool = False
    fill: Any = 0

    _image = derived(lambda self: self)
    _is_encoded = _is_media = True
    _is_dense = derived(lambda self: self.stack and not self.channels_last)

    def __post_init__(self) -> None:
        if self.mode not in _CHANNELS:
            modes = ", ".join(map(str, _CHANNELS))
            raise ValueError(f"mode must be one of {modes}, not {self.mode!r}.")
        if self.size is not None:
            rule = "size is (height, width), or one number for both"
            size = as_shape(self.size, is_positive, rule)
            self._set("size", size if np.iterable(self.size) else size * 2)
            if len(self.size) != 2:
                raise ValueError(f"Bad shape {self.size}: {rule}.")
        if self.crop is not None and not isinstance(self.crop, Crop):
            raise TypeError(f"crop must be from Crop.random, center or fit, not {self.crop!r}.")
        if self.crop is not None and self.size is None:
            raise ValueError("crop= needs size=, to which the box is resized.")
        if self.resample not in (None, *FILTERS):
            raise ValueError(f"resample is one of {', '.join(FILTERS)}, not {self.resample!r}.")
        if self.mode == "P" and self.resample not in (None, "nearest"):
            raise ValueError(f'resample="{self.resample}" would blend class ids. Leave it out.')
        fill = dtypes.argument("fill", self.fill, self._dtype)
        if fill.shape not in ((), (_CHANNELS[self.mode],)):
            raise ValueError(
                f"fill is one number, or one for each channel that mode={self.mode!r} names, not "
                f"{self.fill!r}."
            )
        self._set("fill", frozen(fill))
        super().__post_init__()

    @property
    def _dtype(self) -> str:
        return "uint16" if self.mode and self.mode.endswith("16") else "uint8"

    @property
    def _shape(self) -> tuple[int | None, ...]:
        return _CHANNELS[self.mode], *(self.size or (None, None))

    def _allocator(self, allocate: Allocate) -> Allocate:
        def channels_last(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            *outer, channels, height, width = shape
            return np.moveaxis(allocate((*outer, height, width, channels), dtype), -1, -3)

        return channels_last if self.channels_last else allocate

    def _laid_out(self, values: Values, allocate: Allocate) -> Values:
        if not self.channels_last:
            return values
        if isinstance(values, Flat):
            return Flat(np.asarray(self._laid_out(values.values, allocate)), values.offsets)
        if isinstance(values, list):
            return [self._laid_out(value, allocate) for value in values]
        if getattr(values, "ndim", 0) < 3 or np.moveaxis(values, -3, -1).flags.c_contiguous:
            return values
        out = self._allocator(allocate)(values.shape, values.dtype)
        out[...] = values
        return out

    @property
    def _style(self) -> Style:
        ids = self.mode == "P"
        return Style(
            channels=_CHANNELS[self.mode],
            is_deep=self._dtype == "uint16",
            ids=ids,
            size=self.size,
            resample=self.resample or ("nearest" if ids else "bilinear"),
            channels_last=self.channels_last,
            draft=self.draft and not ids,
            fill=self.fill,
        )

    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Values:
        if (view := context.view) is None:
            view = images.View(data, spans, context.owners, self._style)
            decode_together([(self, view)], context.seeds, context.allocate)
        return view.pixels()

    def _encode(self, value: Any, siblings: dict[str, list[int]]) -> list[bytes]:
        if isinstance(value, bytes | bytearray | memoryview):
            with opened(bytes(value)):
                return [bytes(value)]
        if not isinstance(value, PIL.Image.Image):
            pixels = dtypes.exactly(value, dtypes.DTYPES[self._dtype])
            pixels = pixels[None] if pixels.ndim == 2 else pixels
            channels = _CHANNELS[self.mode]
            if pixels.ndim != 3 or len(pixels) not in ([channels] if channels else range(1, 5)):
                raise ValueError(f"its shape is {pixels.shape}, not [{channels or 'C'}, H, W]")
            if self._dtype == "uint16" and len(pixels) > 1:
                raise ValueError("Pillow cannot write 16-bit colour, so pass an encoded PNG")
            pixels = pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
            value = PIL.Image.fromarray(pixels)
        if value.mode in ("I", "F"):  # Pillow would clip the one, and fail on the other.
            value = PIL.Image.fromarray(dtypes.exactly(np.asarray(value), np.dtype(np.uint16)))
        out = io.BytesIO()
        (value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value).save(out, "PNG")
        return [out.getvalue()]


def decode_together(
    views: Sequence[tuple[Image, images.View]], seeds: Seeds, allocate: Allocate
) -> None:
    """Crop and decode the images of some specs. Those that share a crop show the same region."""
    by_crop: dict[Crop | None, list[tuple[Image, images.View]]] = {}
    for spec, view in views:
        if len(view.owners):
            by_crop.setdefault(spec.crop, []).append((spec, view))
    for crop, members in by_crop.items():
        sizes = [view.jobs["size"].T for _, view in members]
        leaders = _leaders(sizes, [view.owners for _, view in members]) if crop else sizes
        for (spec, view), own, leader in zip(members, sizes, leaders, strict=True):
            own_seeds = seeds_at(seeds, view.owners)
            placement = crop._aligned(own, leader, spec.size, own_seeds) if crop else []
            # Images that will be padded are copied again, so they need not be the batch's memory.
            view.place(placement, allocate if spec.pad is None or spec.size else memory.empty)
    images.decode([view for members in by_crop.values() for _, view in members])


def _leaders(sizes: list[Array], owners: list[Array]) -> list[Array]:
    """For each image, return the size of its sample's largest image of the same proportions."""
    samples, leaders = np.concatenate(owners), np.concatenate(sizes, axis=1)
    if len(sizes) == 1 and (samples[1:] != samples[:-1]).all():  # Each sample has one image.
        return sizes
    widths, heights = leaders.copy()
    rest = np.lexsort((-widths, -widths * heights, samples))
    while len(rest):  # Each round takes each sample's largest image, with those that match it.
        first = rest[samples[rest].searchsorted(samples[rest])]
        # At some scale, each side is within a pixel of the leader's.
        skew = abs(widths[rest] * heights[first] - heights[rest] * widths[first])
        matches = skew <= widths[first] + heights[first]
        leaders[:, rest[matches]] = leaders[:, first[matches]]
        rest = rest[~matches]
    return np.split(leaders, np.cumsum(list(map(len, owners[:-1])), dtype=int), axis=1)
