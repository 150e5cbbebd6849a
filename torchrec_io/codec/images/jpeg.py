"""Decodes a JPEG with Pillow, and notices if some of it is missing.

When coded data ends early at a marker, libjpeg warns and paints the rest gray. Pillow does not pass
the warning on, so this finds out in other ways.
"""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import PIL.Image
import PIL.ImageFile

INCOMPLETE = "some of its data is damaged or missing"

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_SEQUENTIAL, _PROGRESSIVE, _START_OF_SCAN, _END = {0xC0, 0xC1}, 0xC2, 0xDA, 0xD9
_RESTARTS = range(0xD0, 0xD8)
_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 stay: they name the colour space.
_MAX_SCANS = 100  # A scan of a few bytes costs a pass over the image. Encoders write about ten.
# libjpeg reads 8 bytes ahead. These are all one bits, which are never a Huffman code.
_READ_AHEAD = b"\xff\0" * 8
_FILLER = bytes(range(1, 255, 8))


class _Segment(NamedTuple):
    marker: int
    content: bytes
    """The marker, its parameters, and any coded data that follows."""


def without_metadata(jpeg: bytes) -> bytes:
    return _joined(list(_segments(jpeg)))


def load(jpeg: bytes, gray: bool, shrink: int) -> PIL.Image.Image:
    """Decode at `1 / shrink` of the size; if `gray`, only the brightness."""

    def decoded(content: bytes) -> PIL.Image.Image:
        image = PIL.Image.open(io.BytesIO(content), formats=["JPEG"])
        image.draft("L" if gray else None, (image.width // shrink, image.height // shrink))
        image.load()
        return image

    segments = list(_segments(jpeg))
    markers = [segment.marker for segment in segments]
    if (scans := markers.count(_START_OF_SCAN)) > _MAX_SCANS:
        raise ValueError(f"it has more than {_MAX_SCANS} scans")
    # Arithmetic coding may end early by design.
    is_huffman = any(marker in (*_SEQUENTIAL, _PROGRESSIVE) for marker in markers)
    if PIL.ImageFile.LOAD_TRUNCATED_IMAGES or (_END in markers and not is_huffman):
        return decoded(_joined(segments))
    if _END not in markers:
        raise ValueError("it is truncated")
    if scans == 1 and markers[-2] == _START_OF_SCAN and _PROGRESSIVE not in markers:
        # With no marker after its one run of data, a decoder that wants more reports that.
        return decoded(_joined(segments[:-1]) + _READ_AHEAD)
    image = decoded(_joined(segments))
    if decoded(_padded(segments)).tobytes() != image.tobytes():
        raise ValueError(INCOMPLETE)
    return image


def _segments(jpeg: bytes) -> Iterator[_Segment]:
    found, in_scan = _MARKER.search(jpeg, 2), False
    while found:
        start, end = found.span()
        marker = jpeg[end - 1]
        if marker == _END:
            yield _Segment(marker, found[0])
            return
        if marker not in _RESTARTS:
            end += int.from_bytes(jpeg[end : end + 2])
        in_scan = marker == _START_OF_SCAN or (in_scan and marker in _RESTARTS)
        found = _MARKER.search(jpeg, end)
        coded = jpeg[end : found.start() if found else None].rstrip(b"\xff") if in_scan else b""
        if marker not in _METADATA:
            yield _Segment(marker, jpeg[start:end] + coded)


def _joined(segments: list[_Segment]) -> bytes:
    return b"".join([b"\xff\xd8", *(segment.content for segment in segments)])


def _padded(segments: list[_Segment]) -> bytes:
    """Add filler after each run of coded data. That changes the pixels only if one was short."""
    parts, restarts = [b"\xff\xd8"], None  # How many the current scan has had.
    for marker, content in segments:
        if restarts is not None:
            expected = _RESTARTS[restarts % 8]
            parts.append(_FILLER)
            if marker != expected:
                parts += [bytes([0xFF, expected]), _FILLER]
        if marker == _START_OF_SCAN:
            restarts = 0
        elif restarts is not None and marker in _RESTARTS:
            restarts += 1
        else:
            restarts = None
        parts.append(content)
    return b"".join(parts)
