"""A sample's images, which are decoded together, and the labels that follow them."""

import difflib
from collections.abc import Mapping

import numpy as np

from ..codec.images import View
from ..codec.interface import Allocate, Array, Column
from ..errors import printable
from .fields import Field, name_of
from .image import decode_together
from .seeds import Seeds


class Scene:
    """The fields that hold or follow images, by their positions among all fields."""

    def __init__(self, fields: list[Field]) -> None:
        self.images = {at: f.spec._image for at, f in enumerate(fields) if f.spec._is_image}
        names = {fields[at].name: at for at in self.images}
        self._followed = {at: _followed(f, names) for at, f in enumerate(fields) if f.spec._follows}

    def decode(
        self, columns: Mapping[int, tuple[Column, Array]], seeds: Seeds, allocate: Allocate
    ) -> dict[int, View]:
        """Return each field's view, given the images' columns and the sample of each row."""
        views = {}
        for at, (column, owners) in columns.items():
            image, spans = self.images[at], column.values
            owners = owners.repeat(column.counts)
            if image.default is not None:  # It serves for empty strings too.
                filled = spans[:, 1] > spans[:, 0]
                spans, owners = spans[filled], owners[filled]
            views[at] = View(column.data, spans, owners, image._style)
        decode_together([(self.images[at], view) for at, view in views.items()], seeds, allocate)
        return views | {at: views[image] for at, image in self._followed.items() if image in views}


def _followed(field: Field, images: dict[str, int]) -> int:
    """Return the image that a field names: in the field's own group, or else in one around it."""
    name = str(field.spec._follows)
    for depth in reversed(range(len(field.path))):
        if (path := name_of((*field.path[:depth], name))) in images:
            return images[path]
    close = [other for other in images if other.endswith(f"/{name}")]
    close = close or difflib.get_close_matches(name, images, 1, cutoff=0)
    advice = f'Did you mean "{close[0]}"?' if close else "Add one, and give its name in features."
    raise ValueError(
        printable(
            f'Feature "{field.name}" follows "{name}", which is no Image in features. {advice}'
        )
    )


def owners_of(column: Column) -> Array:
    """Return the record that each row of a column belongs to."""
    if column.steps is None:
        return np.arange(len(column.counts))
    return np.arange(len(column.steps)).repeat(column.steps)
