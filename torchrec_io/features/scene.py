"""A sample's images, which are decoded together, and the labels that follow them."""

from collections.abc import Mapping

from ..codec.images import View
from ..codec.interface import Allocate, Array, Column
from ..errors import printable
from .explain import suggestion
from .fields import Field, Path, name_of
from .image import decode_together
from .seeds import Seeds


class Scene:
    """The fields that hold or follow images, by their paths."""

    def __init__(self, fields: list[Field]) -> None:
        self.images = {field.path: field.spec._image for field in fields if field.spec._is_image}
        names = {name_of(path): path for path in self.images}
        self._followed = {f.path: _followed(f, names) for f in fields if f.spec._follows}

    def decode(
        self, columns: Mapping[Path, tuple[Column, Array]], seeds: Seeds, allocate: Allocate
    ) -> dict[Path, View]:
        """Return each field's view, given the images' columns and the samples that they are of."""
        views = {}
        for path, (column, owners) in columns.items():
            image, spans, steps = self.images[path], column.values, column.steps
            owners = (owners if steps is None else owners.repeat(steps)).repeat(column.counts)
            if image.default is not None:  # It serves for empty strings too.
                filled = spans[:, 1] > spans[:, 0]
                spans, owners = spans[filled], owners[filled]
            views[path] = View(column.data, spans, owners, image._style)
        decode_together([(self.images[at], view) for at, view in views.items()], seeds, allocate)
        return views | {at: views[image] for at, image in self._followed.items() if image in views}


def _followed(field: Field, images: dict[str, Path]) -> Path:
    """Return the image that a field names: in the field's own group, or else in one around it."""
    name = str(field.spec._follows)
    for depth in reversed(range(len(field.path))):
        if (path := name_of((*field.path[:depth], name))) in images:
            return images[path]
    advice = suggestion(name, images, cutoff=0) or " Add one, and give its name in features."
    problem = f'Feature "{field.name}" follows "{name}", which is no Image in features.'
    raise ValueError(printable(problem + advice))
