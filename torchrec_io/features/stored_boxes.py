"""Recognises stored boxes, to suggest `Boxes` for them."""

import re
from collections.abc import Callable, Collection

from ..errors import printable, warn
from .boxes import Boxes, Geometry
from .fields import Field

_SIDES = ("ymin", "xmin", "ymax", "xmax")
_SIDE = re.compile(rf"((?:.*/)?bbox/)(?:{'|'.join(_SIDES)})")

Recognise = Callable[[str, str], Boxes | None]
"""Given a key and an image's name, returns the spec for the boxes that the key is part of."""


def object_detection_api(key: str, image: str) -> Boxes | None:
    """Recognise the Object Detection API's lists, such as "image/object/bbox/xmin"."""
    found = _SIDE.fullmatch(key)
    return found and Boxes(image, key=[found[1] + side for side in _SIDES])


def warn_if_left_behind(fields: Collection[Field], recognise: Recognise) -> None:
    """Warn, once, if boxes are read as plain numbers beside a crop, and nothing moves them."""
    cropped = [field.name for field in fields if field.spec._is_image and field.spec._image.crop]
    if not cropped or any(isinstance(field.spec, Geometry) for field in fields):
        return
    moved = {key.name for field in fields if field.spec._follows for key in field.keys}
    for field in fields:
        if field.key not in moved and (boxes := recognise(field.key, cropped[0])):
            message = (
                f'Feature "{field.name}" holds box coordinates, which as plain numbers do not '
                f'follow the crop of "{cropped[0]}". Read them with {boxes!r}, or move them '
                "yourself with Geometry."
            )
            warn(printable(message))
            return
