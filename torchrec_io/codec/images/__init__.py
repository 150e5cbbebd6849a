"""Decodes images to pixels, a batch at a time.

1. Read every header, and fill in a table with one job for each image.
2. Place the boxes, and allocate the output.
3. One native call does the jobs of ordinary JPEGs.
4. Pillow decodes the rest one by one, and raises every error.
"""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import PIL.Image
import PIL.ImageFile

from ..interface import Allocate, Array, Misfit
from . import reference
from .formats import INCOMPLETE, damaged, format_of, opened
from .table import DAMAGED, DONE, FILTERS, FOR_LIBJPEG, FOR_PILLOW, JOB, Style

# Imported now, since an import in a pool thread could be under way at a fork.
try:
    from . import _native
except ImportError as error:
    _MISSING: str | None = str(error)
else:
    _MISSING = None
_fallbacks = itertools.count()  # Of two threads, only one gets 0.
_MAX_NATIVE_SIDE = 65535

Pixels = Array | list[Array]
Boxes = Callable[[Array, Array], Array] | None
"""Given the images' widths and heights, returns their boxes. None keeps the whole images."""


def decode(data: Array, spans: Array, style: Style, crop: Boxes, allocate: Allocate) -> Pixels:
    """Return `[images, C, H, W]`, or a list if they differ in shape; or raise `Misfit`."""
    choice = os.environ.get("TORCHREC_IO_ENGINE")
    is_native = not _MISSING and choice != "python"
    jobs = np.zeros(len(spans), JOB)
    jobs["start"], jobs["end"] = spans.T
    if is_native and not style.is_deep and max(style.size or [0]) <= _MAX_NATIVE_SIDE:
        _read_jpeg_headers(data, jobs, style)
    is_jpeg = _read_other_headers(data, jobs)
    if _MISSING and choice != "python" and is_jpeg.any() and next(_fallbacks) == 0:
        warnings.warn(
            f"torchrec_io's JPEG extension is not available ({_MISSING}), so it decodes the same "
            "images more slowly, with Pillow. Install a C compiler and libjpeg-turbo's headers "
            "(libjpeg-dev with apt, libjpeg-turbo-devel with dnf, libjpeg-turbo with conda), and "
            "reinstall torchrec_io.",
            RuntimeWarning,
            stacklevel=1,
        )
    _place_boxes(jobs, style, crop, is_jpeg)

    shapes = np.array([jobs["channels"], jobs["out_height"], jobs["out_width"]])
    sizes = shapes.prod(0)
    jobs["offset"] = sizes.cumsum() - sizes
    repeats = _repeats(jobs)
    jobs["state"][list(repeats)] = DONE
    out = allocate((int(sizes.sum()),), np.dtype(np.uint16 if style.is_deep else np.uint8))
    if is_native:
        _native.decode(data, jobs, out, FILTERS.index(style.resample), style.channels_last)
    for row in (jobs["state"] != DONE).nonzero()[0].tolist():
        with _errors_of(row):
            _with_pillow(data, jobs[row], style, out, is_native)
    for row, first in repeats.items():
        style.target(out, jobs[row])[...] = style.target(out, jobs[first])

    if (shapes == shapes[:, :1]).all():
        return style.shaped(out, jobs[0], len(jobs))
    return [style.target(out, job) for job in jobs]


def _repeats(jobs: Array) -> dict[int, int]:
    """Map each job that has the bytes and the box of an earlier one, as in a window, to that."""
    if (np.diff(jobs["start"]) > 0).all():
        return {}
    keys = jobs[["start", "end", "left", "top", "box_width", "box_height", "flip"]].tolist()
    firsts = {key: row for row, key in reversed(list(enumerate(keys)))}
    return {row: firsts[key] for row, key in enumerate(keys) if firsts[key] != row}


@contextmanager
def _errors_of(row: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Misfit.of(row, error) from None


def _read_jpeg_headers(data: Array, jobs: Array, style: Style) -> None:
    """Mark the jobs that libjpeg can do, and fill in their sizes and channels."""
    _native.read_headers(data, jobs)
    # Pillow gives the warning or the error for images that are too large.
    if (limit := PIL.Image.MAX_IMAGE_PIXELS) is not None:
        jobs["state"][jobs["width"] * jobs["height"] > limit] = FOR_PILLOW
    if style.ids:
        jobs["state"][jobs["channels"] > 1] = FOR_PILLOW


def _read_other_headers(data: Array, jobs: Array) -> Array:
    """Read with Pillow the headers that libjpeg has not. Return which images are JPEGs."""
    is_jpeg: Array = jobs["state"] == FOR_LIBJPEG
    for row in (~is_jpeg).nonzero()[0].tolist():
        job = jobs[row]
        with _errors_of(row), opened(data[job["start"] : job["end"]].tobytes()) as image:
            job["width"], job["height"] = image.size
            job["channels"] = reference.stored_channels(image)
            is_jpeg[row] = image.format == "JPEG"
    return is_jpeg


def _place_boxes(jobs: Array, style: Style, crop: Boxes, is_jpeg: Array) -> None:
    widths, heights = jobs["width"], jobs["height"]
    box = crop(widths, heights) if crop else (0, 0, widths, heights, 0)
    jobs["left"], jobs["top"], jobs["box_width"], jobs["box_height"], jobs["flip"] = box
    jobs["out_height"], jobs["out_width"] = style.size or (heights, widths)
    if style.channels:
        jobs["channels"] = style.channels
    jobs["shrink"] = 1
    if style.draft:
        reduction = np.minimum(
            jobs["box_width"] // jobs["out_width"], jobs["box_height"] // jobs["out_height"]
        )
        for shrink in (2, 4, 8):
            jobs["shrink"][is_jpeg & (reduction >= shrink)] = shrink
    # The order changes the rounding. This is Pillow 13's rule, kept whichever version is installed.
    rows_lost = jobs["box_height"] // jobs["shrink"] - jobs["out_height"]
    columns_lost = jobs["box_width"] // jobs["shrink"] - jobs["out_width"]
    jobs["down_first"] = rows_lost > np.maximum(2 * columns_lost, 0)


def _with_pillow(data: Array, job: np.void, style: Style, out: Array, is_native: bool) -> None:
    if job["state"] == DAMAGED and not PIL.ImageFile.LOAD_TRUNCATED_IMAGES:
        raise damaged("JPEG", INCOMPLETE)
    shrink = int(job["shrink"])
    encoded = data[job["start"] : job["end"]].tobytes()
    pixels = reference.decode(encoded, int(job["channels"]), shrink, style)
    if pixels.shape[:2] != (-(-job["height"] // shrink), -(-job["width"] // shrink)):
        raise damaged(format_of(encoded), "its size is not the one in its header")
    target = style.target(out, job).transpose(1, 2, 0)
    if not style.size:
        target[...] = pixels
        return
    blends = style.resample != "nearest" and (job["box_height"], job["box_width"]) != style.size
    # As in Pillow, so that the colours of clear pixels do not bleed into others.
    if is_weighted := blends and job["channels"] in (2, 4) and not style.is_deep:
        pixels = reference.premultiplied(pixels)
    longest = max(job[side] for side in ("width", "height", "out_width", "out_height"))
    if is_native and not style.is_deep and longest <= _MAX_NATIVE_SIDE:
        pixels, method = np.ascontiguousarray(pixels), FILTERS.index(style.resample)
        _native.resize(pixels, np.array([job]), out, method, style.channels_last)
    else:
        reference.resize(pixels, job, style, out)
    if is_weighted:
        target[...] = reference.premultiplied(target, undo=True)
