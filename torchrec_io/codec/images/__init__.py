"""Decodes images to pixels, a batch at a time.

1. A `View`, which is one spec's images, reads every header into a table with a job for each image.
2. `View.place` takes the boxes that a crop has chosen, and allocates the output.
3. `decode` does the jobs of ordinary JPEGs in one native call, with one decode for all the views.
4. Pillow decodes the rest one by one, and words every error.
"""

import functools
import io
import itertools
import math
import os
import warnings
from collections.abc import Sequence

import numpy as np
import PIL.Image
import PIL.ImageFile

from ..interface import NO_DATA, Allocate, Array, Misfit
from . import reference
from .formats import INCOMPLETE, damaged, format_of, opened
from .table import DAMAGED, DONE, FILTERS, FOR_LIBJPEG, FOR_PILLOW, JOB, PLACEMENT, Style

# Imported now, since an import in a pool thread could be under way at a fork.
try:
    from . import _native
except ImportError as error:
    _MISSING: str | None = str(error)
else:
    _MISSING = None
_fallbacks = itertools.count()  # Of two threads, only one gets 0.
_MAX_NATIVE_SIDE = 65535
_MAX_SMALL_PIXELS = 64 * 64  # Up to here, our Huffman tables take longer to build than they save.


class View:
    """One spec's images in a batch: a job for each, and the memory for their pixels.

    A bad image does not stop other views, so its error waits until `pixels` is called.
    """

    def __init__(self, data: Array, spans: Array, owners: Array, style: Style) -> None:
        self.data, self.style, self.out = data, style, NO_DATA
        self.owners = owners
        """The sample that each image belongs to, in ascending order."""
        self.misfit: Misfit | None = None
        self.jobs = jobs = np.zeros(len(spans), JOB)
        jobs["row"], (jobs["start"], jobs["end"]) = np.arange(len(jobs)), spans.T
        jobs["size"] = 1  # So that even a bad image can be placed.
        choice = os.environ.get("TORCHREC_IO_ENGINE")
        self.is_native = not _MISSING and choice != "python" and not style.is_deep
        self._is_jpeg = self._read_headers()
        if _MISSING and choice != "python" and self._is_jpeg.any() and next(_fallbacks) == 0:
            warnings.warn(
                f"torchrec_io's JPEG extension is not available ({_MISSING}), so it decodes the "
                "same images more slowly, with Pillow. Install a C compiler and libjpeg-turbo's "
                "headers (libjpeg-dev with apt, libjpeg-turbo-devel with dnf, libjpeg-turbo with "
                "conda), and reinstall torchrec_io.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _read_headers(self) -> Array:
        """Fill in sizes and channels, and mark libjpeg's jobs. Return which images are JPEGs."""
        jobs = self.jobs
        if self.is_native:
            _native.read_headers(self.data, jobs)
        # Pillow gives the warning or the error for images that are too large.
        if (limit := PIL.Image.MAX_IMAGE_PIXELS) is not None:
            jobs["state"][np.multiply(*jobs["size"].T) > limit] = FOR_PILLOW
        if self.style.ids:
            jobs["state"][jobs["channels"] > 1] = FOR_PILLOW
        is_jpeg: Array = jobs["state"] == FOR_LIBJPEG
        for row in (~is_jpeg).nonzero()[0].tolist():
            job = jobs[row]
            try:
                with opened(self.data[job["start"] : job["end"]].tobytes()) as image:
                    job["size"] = image.size
                    job["channels"] = reference.stored_channels(image)
                    is_jpeg[row] = image.format == "JPEG"
            except ValueError as error:
                self.misfit = Misfit.of(row, error)
                break
        return is_jpeg

    def place(self, placement: Sequence[Array], allocate: Allocate) -> None:
        """Complete the jobs, and allocate. `placement` is any first columns of `PLACEMENT`."""
        jobs, style = self.jobs, self.style
        jobs["box"] = jobs["size"]
        jobs["out"] = jobs["scaled"] = style.size[::-1] if style.size else jobs["size"]
        for name, values in zip(PLACEMENT, placement, strict=False):
            jobs[name] = values.T
        jobs["shown"] = np.minimum(jobs["scaled"], jobs["out"])
        if style.channels:
            jobs["channels"] = style.channels
        self._choose_methods()
        if self.misfit is None:
            sizes = jobs["channels"] * np.multiply(*jobs["out"].T)
            jobs["offset"] = sizes.cumsum() - sizes
            dtype = np.dtype(np.uint16 if style.is_deep else np.uint8)
            self.out = allocate((int(sizes.sum()),), dtype)
            if (jobs["shown"] < jobs["out"]).any():
                _fill(self.out, style)

    def _choose_methods(self) -> None:
        jobs, style = self.jobs, self.style
        jobs["filter"], jobs["channels_last"] = FILTERS.index(style.resample), style.channels_last
        jobs["shrink"] = 1
        if style.draft:
            reduction = (jobs["box"] / jobs["scaled"]).min(1)
            for shrink in (2, 4, 8):
                jobs["shrink"][self._is_jpeg & (reduction >= shrink)] = shrink
        # The order changes the rounding. This is Pillow 13's rule, whichever version is installed.
        columns_lost, rows_lost = jobs["box"].T // jobs["shrink"] - jobs["scaled"].T
        jobs["down_first"] = rows_lost > np.maximum(2 * columns_lost, 0)
        jobs["state"][_longest_side(jobs) > _MAX_NATIVE_SIDE] = FOR_PILLOW

    def pixels(self) -> Array | list[Array]:
        """Return `[images, C, H, W]`, or a list if they differ in shape; or raise `Misfit`."""
        if misfit := self.misfit:  # A copy, or its traceback would keep this view alive.
            raise Misfit(misfit.row, misfit.problem, undecodable=misfit.undecodable)
        jobs = self.jobs
        shapes = np.array([jobs["channels"], *jobs["out"].T])
        if (shapes == shapes[:, :1]).all():
            return self.canvas(jobs[0], len(jobs))
        return [self.canvas(job) for job in jobs]

    def canvas(self, job: np.void, *count: int) -> Array:
        """Return a job's output as `[C, H, W]`; or `[count, C, H, W]`, with the jobs after it."""
        channels, (width, height) = int(job["channels"]), job["out"].tolist()
        pixels = self.out[job["offset"] :][: math.prod(count) * channels * height * width]
        if self.style.channels_last:
            return np.moveaxis(pixels.reshape(*count, height, width, channels), -1, -3)
        return pixels.reshape(*count, channels, height, width)


def decode(views: Sequence[View]) -> None:
    """Fill the outputs of placed views. Jobs that have the same bytes share a decode."""
    by_buffer: dict[int, list[View]] = {}
    for view in views:
        if view.misfit is None:
            by_buffer.setdefault(id(view.data), []).append(view)
    for sharers in by_buffer.values():
        for number, view in enumerate(sharers):
            view.jobs["view"] = number
        # NumPy is slow to concatenate records.
        jobs = np.frombuffer(b"".join(view.jobs.tobytes() for view in sharers), JOB)
        order = np.lexsort([jobs[name] for name in ("state", "channels", "shrink", "end", "start")])
        jobs = jobs.take(order)
        if (jobs["state"] == FOR_LIBJPEG).any():
            is_large = np.multiply(*jobs["size"].T) > _MAX_SMALL_PIXELS
            jobs["own_huffman"] = is_large & (is_large.any() and _own_huffman_agrees())
            _native.decode(sharers[0].data, jobs, tuple(view.out for view in sharers))
        _with_pillow(sharers, jobs[jobs["state"] != DONE])


@functools.cache
def _own_huffman_agrees() -> bool:
    """Whether our Huffman decoder, which hooks into libjpeg by a private pointer, matches it."""
    noise = np.arange(48 * 64 * 3) ** 3 % 251
    image = PIL.Image.fromarray(noise.astype(np.uint8).reshape(48, 64, 3))
    image.save(jpeg := io.BytesIO(), "JPEG")
    data = np.frombuffer(jpeg.getvalue(), np.uint8)
    style = Style(3, False, False, (16, 16), "bilinear", False, False)
    results = []
    for is_own in (False, True):
        view = View(data, np.array([[0, len(data)]]), np.arange(1), style)
        view.place([np.array(24), np.array(16)], np.zeros)  # A box, so some blocks are skipped.
        view.jobs["own_huffman"] = is_own
        _native.decode(data, view.jobs, (view.out,))
        results.append((view.jobs["state"].item(), view.out.tobytes()))
    return results[0] == results[1] and results[0][0] == DONE


def _longest_side(jobs: Array | np.void) -> Array:
    return np.array([jobs["size"].T, jobs["scaled"].T, jobs["out"].T]).max((0, 1))  # type: ignore[no-any-return]


def _fill(out: Array, style: Style) -> None:
    run = np.array(style.fill, out.dtype)
    # NumPy is quick only at long runs, so a colour is first spread over a row or an image.
    if run.ndim and style.size:
        height, width = style.size
        run = np.tile(run, width) if style.channels_last else run.repeat(height * width)
    out.reshape(-1, run.size)[...] = run


def _with_pillow(views: list[View], jobs: Array) -> None:
    last, pixels = None, NO_DATA
    for job in jobs:
        view = views[job["view"]]
        if view.misfit:
            continue
        style = view.style
        source = job[["start", "end", "channels", "shrink"]].item()
        wanted = source, style.is_deep, style.ids, style.size is None
        try:
            if wanted != last:
                pixels, last = _decoded(view, job), wanted
            _resize(pixels, view, job)
        except ValueError as error:
            view.misfit = Misfit.of(int(job["row"]), error)


def _decoded(view: View, job: np.void) -> Array:
    if job["state"] == DAMAGED and not PIL.ImageFile.LOAD_TRUNCATED_IMAGES:
        raise damaged("JPEG", INCOMPLETE)
    shrink, (width, height) = int(job["shrink"]), job["size"].tolist()
    encoded = view.data[job["start"] : job["end"]].tobytes()
    pixels = reference.decode(encoded, int(job["channels"]), shrink, view.style)
    if pixels.shape[:2] != (-(-height // shrink), -(-width // shrink)):
        raise damaged(format_of(encoded), "its size is not the one in its header")
    return pixels


def _resize(pixels: Array, view: View, job: np.void) -> None:
    style = view.style
    width, height = job["shown"].tolist()
    target = view.canvas(job).transpose(1, 2, 0)[:height, :width]
    if not style.size:
        target[...] = pixels
        return
    blends = job["box"].tolist() != job["scaled"].tolist() and style.resample != "nearest"
    # As in Pillow, so that the colours of clear pixels do not bleed into others.
    if is_weighted := blends and job["channels"] in (2, 4) and not style.is_deep:
        pixels = reference.premultiplied(pixels)
    if view.is_native and _longest_side(job) <= _MAX_NATIVE_SIDE:
        _native.resize(np.ascontiguousarray(pixels), np.asarray(job), view.out)
    else:
        target[...] = reference.resize(pixels, job)
    if is_weighted:
        target[...] = reference.premultiplied(target, undo=True)
