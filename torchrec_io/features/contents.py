"""Detects whether a feature's bytes values are images, other media, serialized tensors or text."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import PIL.Image

from ..codec.images.formats import format_of, opened
from ..codec.interface import Array, Column
from ..records.records import Records
from . import image, tensor
from .blob import Blob
from .lists import read_strings
from .values import owner

_MAX_LISTED = 10  # How many of a feature's bad images are listed.
_MAX_DEFICIT = 100  # The search for files ends once other values outnumber them by this.
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_BASE64 = rb"(data:image/[\w.+-]+;base64,)?%b[\w+/=\r\n-]{16}"
_SIGNATURES = {
    "WAV sound": rb"(RIFF|RF64)....WAVE",
    "FLAC sound": rb"fLaC[\0\x80]",
    "Ogg sound": rb"OggS\0\x02(?!.{23}theora)",
    # A tag; or a frame's header, which is short enough to be chance, and the next frame's.
    "MP3 sound": rb"ID3[\x02-\x04]\0|(\xff[\xe2\xe3\xf2\xf3\xfa\xfb])[\x10-\xeb].{21,1438}?\1",
    "mp4 file": rb"\0\0..ftyp(?!avi[fs]|hei[cx]|mif1)",
    "base64 JPEG image": _BASE64 % rb"[/_]9j[/_]",
    "base64 PNG image": _BASE64 % rb"iVBORw0KGg",
    "base64 GIF image": _BASE64 % rb"R0lGOD",
    "base64 WEBP image": _BASE64 % rb"UklGR.{7}RUJQ",
}
_PATTERNS = {kind: re.compile(pattern, re.DOTALL) for kind, pattern in _SIGNATURES.items()}


def kind_of(value: bytes) -> str | None:
    """Return what a value holds, such as "FLAC sound" or "PNG image", if that is known."""
    if (name := format_of(value)) in ("JPEG", "PNG"):
        return f"{name} image"
    if name:  # Other signatures are short or shared, so the header decides.
        with suppress(ValueError), opened(value):
            return f"{name} image"
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.match(value)), None)


def is_sound(kind: str | None) -> bool:
    return kind is not None and kind.endswith(" sound")


def image_header(value: bytes) -> PIL.Image.Image | None:
    """Return an image with only its header read, or None if it is not one that `Image` reads."""
    with suppress(ValueError), opened(value) as found:
        return None if found.mode in ("I", "F") else found
    return None


def resembles_tensor(value: bytes) -> bool:
    """Whether a value begins with a dtype and a shape, as a TensorProto does."""
    return value.startswith(b"\x08") and value[2:3] == b"\x12"


def tensor_header(value: bytes) -> tuple[str, tuple[int, ...]] | None:
    """Return the dtype and shape of a sound serialized tensor, or else None."""
    if not resembles_tensor(value):
        return None  # Short strings parse as all sorts of things.
    return None if fault(tensor.SerializedTensor(), value) else tensor.parse(value)[1:]


def is_readable(value: bytes) -> bool:
    return "".join(value.decode(errors="surrogateescape").split()).isprintable()


def fault(spec: Blob, value: bytes) -> str | None:
    """Try to decode a value, and return the error message if that fails."""
    try:
        spec._decode_one(np.frombuffer(value, np.uint8))
    except ValueError as error:
        return str(error)
    return None


def extremes(numbers: Array) -> set[int]:
    """Return the least and the greatest number, which is all that a summary keeps of a block."""
    return {int(numbers.min()), int(numbers.max())} if len(numbers) else set()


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
class Contents:
    """A running summary of one feature's bytes values. If most are files, the others are bad."""

    sizes: set[int] = field(default_factory=set)
    is_text: bool = True
    tensors: set[str] | None = field(default_factory=set)
    """Their dtypes, or None if not all were tensors."""
    tensor_shapes: Shapes = field(default_factory=Shapes)
    image_shapes: Shapes = field(default_factory=Shapes)
    files: Counter[str | None] = field(default_factory=Counter)
    """How many values hold each kind of file, or None."""
    images: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many of those are images of each format and mode."""
    bad_images: int = 0
    first_bad: list[tuple[tuple[str, int, int], str]] = field(default_factory=list)
    """Each one's `Records.origin`, and the problem that completes 'feature "name" ...'."""

    @property
    def are_images(self) -> bool:
        return 2 * self.images.total() > self.files.total()

    @property
    def media(self) -> list[str]:
        """The kinds of file, such as "WAV sound", if most values are files but not images."""
        return sorted(filter(None, self.files)) if self._deficit < 0 and not self.are_images else []

    @property
    def _deficit(self) -> int:
        return 2 * self.files[None] - self.files.total()

    def add(self, column: Column, records: Records) -> None:
        self.sizes |= extremes(column.values[:, 1] - column.values[:, 0])
        if not self.is_text and self.tensors is None and self._deficit >= _MAX_DEFICIT:
            return
        values = read_strings(column, "bytes")
        for i, value in enumerate(takewhile(lambda _: self._deficit < _MAX_DEFICIT, values)):
            is_bad = not self._add_file(value)
            self.bad_images += is_bad
            if is_bad and len(self.first_bad) < _MAX_LISTED:
                row = owner(column.counts, i)
                row = row if column.steps is None else owner(column.steps, row)
                problem = fault(image.Image(), value) or "holds an image whose header is damaged."
                self.first_bad.append((records.origin(row), problem))
        for value in dict.fromkeys(values):
            self.is_text = self.is_text and is_readable(value)
            if self.tensors is not None and (header := tensor_header(value)):
                self.tensors.add(header[0])
                self.tensor_shapes.add(header[1])
            else:
                self.tensors = None

    def _add_file(self, value: bytes) -> bool:
        """Count a value's kind of file, and return whether it seems to be an undamaged image."""
        header = image_header(value)
        self.files[f"{header.format} image" if header else kind_of(value)] += 1
        if header is None:
            return False
        name = str(header.format)
        self.images[name, header.mode] += 1
        self.image_shapes.add((header.height, header.width))
        # Decoding all would be slow, so only those without their format's ending are decoded.
        return value.endswith(_ENDINGS.get(name, b"")) or not fault(image.Image(), value)

    def blob(self) -> Blob | None:
        """Return the spec of one value, if the values are images or tensors."""
        if self.are_images:
            modes = {mode for _, mode in self.images}
            mode = "L" if modes <= {"1", "L"} else "RGB"
            mode = "RGBA" if modes & {"RGBA", "LA"} else mode
            mode = "I;16" if modes == {"I;16"} else mode
            return image.Image(mode, stack=self.image_shapes.are_alike)
        if self.tensors:
            dtype = next(iter(self.tensors)) if len(self.tensors) == 1 else None
            stack = self.tensor_shapes.are_alike and dtype is not None
            return tensor.SerializedTensor(dtype, self.tensor_shapes.common, stack=stack)
        return None
