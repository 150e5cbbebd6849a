"""A sample's images, which are decoded together."""

from collections.abc import Mapping

import numpy as np

from ..codec.images import View
from ..codec.interface import Allocate, Array, Column
from .fields import Field
from .image import decode_together
from .seeds import Seeds


class Scene:
    """The fields that hold images, by their positions among all fields."""

    def __init__(self, fields: list[Field]) -> None:
        self.images = {at: f.spec._image for at, f in enumerate(fields) if f.spec._is_image}

    def decode(
        self, columns: Mapping[int, tuple[Column, Array]], seeds: Seeds, allocate: Allocate
    ) -> dict[int, View]:
        """Return each field's view, given each image's column and the sample of each of its rows."""
        views = {}
        for at, (column, owners) in columns.items():
            image, spans = self.images[at], column.values
            owners = owners.repeat(column.counts)
            if image.default is not None:  # It serves for empty strings too.
                filled = spans[:, 1] > spans[:, 0]
                spans, owners = spans[filled], owners[filled]
            views[at] = View(column.data, spans, owners, image._style)
        decode_together([(self.images[at], view) for at, view in views.items()], seeds, allocate)
        return views


def owners_of(column: Column) -> Array:
    """Return the record that each row of a column belongs to."""
    if column.steps is None:
        return np.arange(len(column.counts))
    return np.arange(len(column.steps)).repeat(column.steps)
