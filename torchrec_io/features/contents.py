"""Detects whether a feature's bytes values are images, other media, serialized tensors or text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..codec.images.formats import opened
from ..codec.interface import Array, Column
from ..errors import place
from ..records.records import Records
from . import explain, image, media, tensor
from .blob import Blob
from .lists import read_strings
from .values import owner

_MAX_LISTED = 10  # How many of a feature's bad images are listed.
_MAX_DEFICIT = 100  # The search for images ends once other values outnumber them by this.
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class ImageHeader(NamedTuple):
    format: str
    mode: str
    size: tuple[int, int]


class BadImage(NamedTuple):
    file: str
    record: int
    offset: int
    problem: str
    """Completes the sentence 'feature "name" ...'."""


def image_header(value: bytes) -> ImageHeader | None:
    """Return an image's format, mode and size, or None if it is not one that `Image` reads."""
    try:
        with opened(value) as found:
            header = ImageHeader(str(found.format), found.mode, (found.height, found.width))
    except ValueError:
        return None
    return None if header.mode in ("I", "F") else header


def tensor_header(value: bytes) -> tuple[str, tuple[int, ...]] | None:
    """Return the dtype and shape of a sound serialized tensor, or else None."""
    if not explain.resembles_tensor(value):
        return None  # Short strings parse as all sorts of things.
    return None if fault(tensor.SerializedTensor(), value) else tensor.parse(value)[1:]


def fault(spec: Blob, value: bytes) -> str | None:
    """Try to decode a value, and return the error message if that fails."""
    try:
        spec._decode_one(np.frombuffer(value, np.uint8))
    except ValueError as error:
        return str(error)
    return None


@dataclass
class Range:
    """The least and the greatest number seen so far."""

    low: int | None = None
    high: int | None = None

    def add(self, numbers: Array) -> None:
        if len(numbers):
            low, high = int(numbers.min()), int(numbers.max())
            self.low = low if self.low is None else min(self.low, low)
            self.high = high if self.high is None else max(self.high, high)


@dataclass
class Shapes:
    """What some arrays' shapes have in common."""

    dims: tuple[int | None, ...] | None = None
    """None in a dimension that varies."""
    ranks: set[int] = field(default_factory=set)

    def add(self, shape: tuple[int, ...]) -> None:
        self.ranks.add(len(shape))
        pairs = zip(shape if self.dims is None else self.dims, shape, strict=False)
        self.dims = tuple(old if old == new else None for old, new in pairs)

    @property
    def common(self) -> tuple[int | None, ...] | None:
        return self.dims if len(self.ranks) == 1 else None

    @property
    def are_alike(self) -> bool:
        return self.common is not None and None not in self.common


@dataclass
class Images:
    """The images among a feature's values. If most are images, the others are bad ones."""

    kinds: set[tuple[str, str]] = field(default_factory=set)
    """Formats and modes."""
    shapes: Shapes = field(default_factory=Shapes)
    lead: int = 0
    """The number of images, less that of other values."""
    bad: int = 0
    first_bad: list[BadImage] = field(default_factory=list)

    def add(self, value: bytes) -> bool:
        """Count a value, and return whether it seems to be an undamaged image."""
        if (header := image_header(value)) is None:
            self.lead -= 1
            return False
        self.lead += 1
        self.kinds.add((header.format, header.mode))
        self.shapes.add(header.size)
        # Decoding all would be slow, so only those without their format's ending are decoded.
        return value.endswith(_ENDINGS.get(header.format, b"")) or not fault(image.Image(), value)

    def note_bad(self, value: bytes, records: Records, row: int) -> None:
        self.bad += 1
        if len(self.first_bad) < _MAX_LISTED:
            file = records.names[records.files[row]]
            number, offset = int(records.numbers[row]), int(records.offsets[row])
            problem = fault(image.Image(), value) or "holds an image whose header is damaged."
            self.first_bad.append(BadImage(file, number, offset, problem))

    def spec(self) -> image.Image:
        modes = {mode for _, mode in self.kinds}
        if modes == {"I;16"}:
            mode = "I;16"
        elif modes & {"RGBA", "LA"}:
            mode = "RGBA"
        else:
            mode = "L" if modes <= {"1", "L"} else "RGB"
        return image.Image(mode, stack=self.shapes.are_alike)


@dataclass
class Contents:
    """A running summary of one feature's bytes values."""

    sizes: Range = field(default_factory=Range)
    is_text: bool = True
    tensors: set[str] | None = field(default_factory=set)
    """Their dtypes, or None if not all were tensors."""
    tensor_shapes: Shapes = field(default_factory=Shapes)
    _images: Images = field(default_factory=Images)
    _kinds: Counter[str | None] = field(default_factory=Counter)
    """How many values hold each kind of file, for as long as that was asked."""

    @property
    def images(self) -> Images | None:
        """The summary of the images, or None unless most values were images."""
        return self._images if self._images.lead > 0 else None

    @property
    def media(self) -> list[str]:
        """The kinds of file, such as "WAV sound", if most values are files but not images."""
        are_files = not self.images and self.not_media < self._kinds.total() / 2
        return sorted(filter(None, self._kinds)) if are_files else []

    @property
    def not_media(self) -> int:
        return self._kinds[None]

    @property
    def _may_be_media(self) -> bool:
        return not self.images and 2 * self.not_media - self._kinds.total() < _MAX_DEFICIT

    @property
    def _may_be_images(self) -> bool:
        return self._images.lead > -_MAX_DEFICIT

    def add(self, column: Column, records: Records) -> None:
        self.sizes.add(column.values[:, 1] - column.values[:, 0])
        if not (
            self.is_text or self.tensors is not None or self._may_be_images or self._may_be_media
        ):
            return
        values = read_strings(column, "bytes")
        self._kinds.update(map(media.kind_of, takewhile(lambda _: self._may_be_media, values)))
        for i, value in enumerate(values):
            if not self._may_be_images:
                break
            if not self._images.add(value):
                row = owner(column.counts, i)
                row = row if column.steps is None else owner(column.steps, row)
                self._images.note_bad(value, records, row)
        for value in dict.fromkeys(values):
            if self.is_text:
                self.is_text = "".join(value.decode(errors="surrogateescape").split()).isprintable()
            if self.tensors is not None:
                if header := tensor_header(value):
                    self.tensors.add(header[0])
                    self.tensor_shapes.add(header[1])
                else:
                    self.tensors = None

    def blob(self) -> Blob | None:
        """Return the spec of one value, if the values are images or tensors."""
        if self.images:
            return self.images.spec()
        if self.tensors:
            dtype = next(iter(self.tensors)) if len(self.tensors) == 1 else None
            stack = self.tensor_shapes.are_alike and dtype is not None
            return tensor.SerializedTensor(dtype, self.tensor_shapes.common, stack=stack)
        return None


def describe_bad(name: explain.Name, images: Images) -> Iterator[str]:
    """Yield a line for each of the first bad images, and one that says what to do."""
    for file, record, offset, problem in images.first_bad:
        yield f"{place(file, record, offset)}: {explain.about(name, problem)}"
    some = (
        f"These are the first {_MAX_LISTED} of {images.bad:,}. " if images.bad > _MAX_LISTED else ""
    )
    yield (
        f'{some}on_error="skip" on a stream, or "replace" on a dataset, reads past bad images. '
        "`torchrec-io verify --decode` finds them all."
    )
