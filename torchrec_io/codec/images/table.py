"""The table of decoding jobs, with a row for each image of each view. csrc/images.h mirrors it.

A job resizes a box of the stored image, cuts a part out of that, and shows the part at the top
left of its output.
"""

from dataclasses import dataclass

import numpy as np

from ..interface import Array

FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")

BOX = ("left", "top", "box_width", "box_height")
PLACEMENT = (*BOX, "flip", "scaled_width", "scaled_height", "cut_left", "cut_top")
"""The columns that a crop chooses. One that shows all of its box gives only the first five."""

JOB = np.dtype(
    [
        (name, np.float64 if name in BOX else np.int64)
        for name in (
            *("view", "row"),  # Whose job it is.
            *("start", "end"),  # Where the encoded image lies.
            *("width", "height", "channels"),  # Its size, and the channels to give.
            *PLACEMENT,
            *("shown_width", "shown_height"),
            *("out_width", "out_height"),
            "shrink",  # A JPEG is decoded at 1 / shrink of its size.
            "filter",  # An index of FILTERS.
            "down_first",  # Whether the height is resized before the width.
            "channels_last",
            "own_huffman",  # Whether huffman.c takes the place of libjpeg's decoder.
            "offset",  # Where its pixels begin in the view's output.
            "state",
        )
    ]
)
"""The dtype of one row."""

# The states of a job.
FOR_PILLOW, FOR_LIBJPEG, DONE, DAMAGED = range(4)
# Whether the mirror comes after the resize or before it, which decides ties for "nearest".
NO_FLIP, FLIP_LAST, FLIP_FIRST = range(3)


@dataclass(frozen=True)
class Style:
    """The decoding options that all images of a view share."""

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
    fill: int | tuple[int, ...] = 0

    def canvas(self, out: Array, job: np.void) -> Array:
        """Return a job's part of the output, as `[C, H, W]`."""
        size = job["channels"] * job["out_height"] * job["out_width"]
        return self.shaped(out[job["offset"] :][:size], job)

    def target(self, out: Array, job: np.void) -> Array:
        """Return the part of a job's canvas that shows the picture, as `[H, W, C]`."""
        return self.canvas(out, job).transpose(1, 2, 0)[: job["shown_height"], : job["shown_width"]]

    def shaped(self, pixels: Array, job: np.void, *count: int) -> Array:
        """View the output's flat pixels as `[*count, C, H, W]`."""
        channels, height, width = job["channels"], job["out_height"], job["out_width"]
        if self.channels_last:
            return np.moveaxis(pixels.reshape(*count, height, width, channels), -1, -3)
        return pixels.reshape(*count, channels, height, width)
