"""The table of decoding jobs, with a row for each image of each view. csrc/images.h mirrors it.

A job resizes a box of the stored image, cuts a part out of that, and shows the part at the top
left of its output.
"""

from typing import Any, NamedTuple

import numpy as np

FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")

PLACEMENT = ("corner", "box", "flip", "scaled", "cut")
"""The columns that a crop chooses: the box's top left and size, whether it is mirrored, its new
size, and the top left of the part that is cut out. A crop may leave out the last ones."""

_COLUMNS = (
    *("view", "row"),  # Whose job it is.
    *("start", "end"),  # Where the encoded image lies.
    *("size", "channels"),  # Its size, and the channels to give.
    *PLACEMENT,
    *("shown", "out"),  # The sizes of the part and of the output.
    "shrink",  # A JPEG is decoded at 1 / shrink of its size.
    "filter",  # An index of FILTERS.
    "down_first",  # Whether the height is resized before the width.
    "channels_last",
    "own_huffman",  # Whether huffman.c takes the place of libjpeg's decoder.
    "offset",  # Where its pixels begin in the view's output.
    "state",
)
_PAIRS: dict[str, Any] = dict.fromkeys(["size", "scaled", "cut", "shown", "out"], (np.int64, 2))
_PAIRS |= dict.fromkeys(["corner", "box"], (np.float64, 2))
JOB = np.dtype([(name, _PAIRS.get(name, np.int64)) for name in _COLUMNS])
"""The dtype of one row. A pair is x and y, or a width and a height."""

# The states of a job.
FOR_PILLOW, FOR_LIBJPEG, DONE, DAMAGED = range(4)
# Whether the mirror comes after the resize or before it, which decides ties for "nearest".
NO_FLIP, FLIP_LAST, FLIP_FIRST = range(3)


class Style(NamedTuple):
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
