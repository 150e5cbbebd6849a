"""The table of decoding jobs, with a row for each image. csrc/images.h mirrors it."""

from dataclasses import dataclass

import numpy as np

from ..interface import Array

FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")

JOB = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("start", "end"),  # Where the encoded image lies.
            *("width", "height", "channels"),  # Its size, and the channels to give.
            *("left", "top", "box_width", "box_height", "flip"),
            "shrink",  # A JPEG is decoded at 1 / shrink of its size.
            *("out_width", "out_height"),
            "down_first",  # Whether the height is resized before the width.
            "offset",  # Where its pixels begin in the output.
            "state",
        )
    ]
)
"""The dtype of one row."""

# The states of a job.
FOR_PILLOW, FOR_LIBJPEG, DONE, DAMAGED = range(4)


@dataclass(frozen=True)
class Style:
    """The decoding options that all images of a batch share."""

    channels: int | None
    """None for as many as are stored."""
    is_deep: bool
    """Whether pixels are uint16."""
    ids: bool
    """Whether pixels are class ids."""
    size: tuple[int, int] | None
    resample: str
    channels_last: bool
    draft: bool

    def target(self, out: Array, job: np.void) -> Array:
        """Return a job's part of the output, as `[C, H, W]`."""
        size = job["channels"] * job["out_height"] * job["out_width"]
        return self.shaped(out[job["offset"] :][:size], job)

    def shaped(self, pixels: Array, job: np.void, *count: int) -> Array:
        """View the output's flat pixels as `[*count, C, H, W]`."""
        channels, height, width = job["channels"], job["out_height"], job["out_width"]
        if self.channels_last:
            return np.moveaxis(pixels.reshape(*count, height, width, channels), -1, -3)
        return pixels.reshape(*count, channels, height, width)
