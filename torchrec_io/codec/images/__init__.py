"""Encoded images to pixels, a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ..interface import Allocate, Array
from . import colours, reference
from .formats import opened
from .plan import DONE, JOB, Style


class ImageError(Exception):
    """One image of a batch cannot be read as asked."""

    def __init__(self, row: int, cause: ValueError) -> None:
        super().__init__(cause)
        self.row, self.cause = row, cause


def decode(
    data: Array,
    spans: Array,
    style: Style,
    crop: Callable[[Array, Array], Array] | None,
    allocate: Allocate,
) -> Array | list[Array]:
    """Return `[images, C, H, W]`, or a list if they differ in shape.

    `crop` is given the images' widths and heights, and returns their boxes.
    """
    jobs = np.zeros(len(spans), JOB)
    jobs["start"], jobs["end"] = spans.T
    is_jpeg = _read_headers(data, jobs)
    _place_boxes(jobs, style, crop, is_jpeg)

    sizes = jobs["channels"] * jobs["out_height"] * jobs["out_width"]
    jobs["offset"] = sizes.cumsum() - sizes
    out = allocate((int(sizes.sum()),), np.dtype(np.uint16 if style.is_deep else np.uint8))

    def target(row: int) -> Array:
        return style.shaped(out[jobs["offset"][row] :][: sizes[row]], jobs[row])

    for row in np.flatnonzero(jobs["state"] != DONE).tolist():
        with _blaming(row):
            _with_pillow(data, jobs[row], style, target(row))

    shapes = jobs[["channels", "out_height", "out_width"]]
    if (shapes == shapes[0]).all():
        return style.shaped(out, jobs[0], len(jobs))
    return [target(row) for row in range(len(jobs))]


@contextmanager
def _blaming(row: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ImageError(row, error) from None


def _read_headers(data: Array, jobs: Array) -> Array:
    """Fill in each image's size and channels, and return which are JPEGs."""
    is_jpeg = np.zeros(len(jobs), bool)
    for row, job in enumerate(jobs):
        with _blaming(row), opened(data[job["start"] : job["end"]].tobytes()) as image:
            job["width"], job["height"] = image.size
            job["channels"] = colours.stored_channels(image)
            is_jpeg[row] = image.format == "JPEG"
    return is_jpeg


def _place_boxes(
    jobs: Array, style: Style, crop: Callable[[Array, Array], Array] | None, is_jpeg: Array
) -> None:
    widths, heights = jobs["width"], jobs["height"]
    box = crop(widths, heights) if crop else (0, 0, widths, heights, 0)
    jobs["left"], jobs["top"], jobs["box_width"], jobs["box_height"], jobs["flip"] = box
    jobs["out_height"], jobs["out_width"] = style.size or (heights, widths)
    if style.channels:
        jobs["channels"] = style.channels
    jobs["shrink"] = 1
    if style.draft:
        room = np.minimum(
            jobs["box_width"] // jobs["out_width"], jobs["box_height"] // jobs["out_height"]
        )
        for shrink in (2, 4, 8):
            jobs["shrink"][is_jpeg & (room >= shrink)] = shrink


def _with_pillow(data: Array, job: np.void, style: Style, target: Array) -> None:
    pixels = colours.decode(
        data[job["start"] : job["end"]].tobytes(),
        int(job["channels"]),
        is_deep=style.is_deep,
        ids=style.ids,
        shrink=int(job["shrink"]),
        is_resized=style.size is not None,
    )
    if style.size:
        pixels = reference.resize(pixels, job, style.resample)
    target[...] = pixels.transpose(2, 0, 1)
