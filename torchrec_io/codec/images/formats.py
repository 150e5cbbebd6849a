"""Opens encoded images with Pillow, as leniently as TensorFlow about all but their pixels.

When a JPEG's coded data ends early at a marker, libjpeg warns and paints the rest gray. Pillow does
not pass the warning on, so `load_jpeg` finds out in other ways.
"""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import PIL.Image
import PIL.ImageFile

from ..interface import Undecodable

# Pillow opens many more formats, some by starting another program.
_SIGNATURES = {
    b"\xff\xd8\xff": "JPEG",
    b"\x89PNG": "PNG",
    b"GIF8": "GIF",
    b"BM": "BMP",
    b"RIFF": "WEBP",
    b"II*\0": "TIFF",
    b"MM\0*": "TIFF",
    b"\0\0\0\x0cjP  ": "JPEG2000",
    b"\xff\x4f\xff\x51": "JPEG2000",
}

INCOMPLETE = "some of its data is damaged or missing"

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_SEQUENTIAL, _PROGRESSIVE, _START_OF_SCAN, _END = {0xC0, 0xC1}, 0xC2, 0xDA, 0xD9
_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_RESTARTS = range(0xD0, 0xD8)
_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 stay: they name the colour space.
_MAX_SCANS = 100  # A scan of a few bytes costs a pass over the image. Encoders write about ten.
# libjpeg reads 8 bytes ahead. These are all one bits, which are never a Huffman code.
_READ_AHEAD = b"\xff\0" * 8
_FILLER = bytes(range(1, 255, 8))


def format_of(encoded: bytes) -> str | None:
    return next((name for start, name in _SIGNATURES.items() if encoded.startswith(start)), None)


def damaged(name: str | None, reason: object) -> Undecodable:
    return Undecodable(
        f"holds a {name} image that cannot be decoded: {reason}. Fixed(bytes) reads it as is."
    )


@contextmanager
def opened(encoded: bytes) -> Iterator[PIL.Image.Image]:
    """Read an image's header, and turn whatever goes wrong with it into an `Undecodable`."""
    name = format_of(encoded)
    if name is None:
        raise Undecodable(
            f"is no encoded image: it begins {encoded[:8]!r}. For raw pixels use Raw; for an "
            "optional image, default=."
        )
    try:
        if name == "JPEG":
            encoded = b"".join(_segments(encoded))
        elif name == "PNG":
            encoded = _essential_chunks(encoded)
        yield PIL.Image.open(io.BytesIO(encoded), formats=[name])
    except PIL.Image.DecompressionBombError as error:
        raise Undecodable(
            f"holds too large an image. {error} Raise PIL.Image.MAX_IMAGE_PIXELS to read it."
        ) from None
    except (MemoryError, Undecodable):
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        reason = "its header is damaged" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise damaged(name, reason) from None


def _essential_chunks(png: bytes) -> bytes:
    """Leave out a PNG's metadata, which Pillow refuses if it is large or damaged."""
    kept, at = [png[:8]], 8
    while (end := at + 12 + int.from_bytes(png[at : at + 4])) <= len(png):
        chunk, kind = png[at:end], png[at + 4 : at + 8]
        is_optional = kind.isalpha() and kind[:1].islower()
        is_sound_alpha = kind == b"tRNS" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if is_sound_alpha or not is_optional:
            kept.append(chunk)
        at = end
        if kind == b"IEND":
            break
    return b"".join([*kept, png[at:]])


def load_jpeg(jpeg: bytes, gray: bool, shrink: int) -> PIL.Image.Image:
    """Decode at `1 / shrink` of the size; if `gray`, only the brightness."""

    def decoded(segments: list[bytes]) -> PIL.Image.Image:
        content = b"".join(segments)
        image = PIL.Image.open(io.BytesIO(content), formats=["JPEG"])
        image.draft("L" if gray else None, (image.width // shrink, image.height // shrink))
        # libjpeg cannot pause within arithmetic-coded data, so it must get all of it at once.
        image.decodermaxblock = len(content)
        image.load()
        return image

    segments = list(_segments(jpeg))
    markers = [segment[1] for segment in segments]
    if (scans := markers.count(_START_OF_SCAN)) > _MAX_SCANS:
        raise ValueError(f"it has more than {_MAX_SCANS} scans")
    if PIL.ImageFile.LOAD_TRUNCATED_IMAGES:
        return decoded(segments)
    if _END not in markers:
        raise ValueError("it is truncated")
    if _lacks_channel(segments):
        raise ValueError(INCOMPLETE)
    if {*_SEQUENTIAL, _PROGRESSIVE}.isdisjoint(markers):  # Arithmetic coding may end early.
        return decoded(segments)
    if scans == 1 and markers[-2] == _START_OF_SCAN and _PROGRESSIVE not in markers:
        # With no marker after its one run of data, a decoder that wants more reports that.
        return decoded([*segments[:-1], _READ_AHEAD])
    image = decoded(segments)
    if decoded(_padded(segments)).tobytes() != image.tobytes():
        raise ValueError(INCOMPLETE)
    return image


def _lacks_channel(segments: list[bytes]) -> bool:
    """Whether the frame's header lists a channel that no scan holds."""
    listed, scanned = set[int](), set[int]()
    for segment in segments:
        if segment[1] in _FRAMES:
            listed.update(segment[10::3])
        elif segment[1] == _START_OF_SCAN:
            scanned.update(segment[5 : 5 + 2 * int.from_bytes(segment[4:5]) : 2])
    return not listed <= scanned


def _segments(jpeg: bytes) -> Iterator[bytes]:
    """Yield a JPEG's segments, but not metadata: 0xFF, a marker, its parameters and coded data."""
    yield jpeg[:2]
    found, in_scan = _MARKER.search(jpeg, 2), False
    while found:
        start, end = found.span()
        marker = jpeg[end - 1]
        if marker == _END:
            yield found[0]
            return
        if marker not in _RESTARTS:
            end += int.from_bytes(jpeg[end : end + 2])
        in_scan = marker == _START_OF_SCAN or (in_scan and marker in _RESTARTS)
        found = _MARKER.search(jpeg, end)
        coded = jpeg[end : found.start() if found else None].rstrip(b"\xff") if in_scan else b""
        if marker not in _METADATA:
            yield jpeg[start:end] + coded


def _padded(segments: list[bytes]) -> list[bytes]:
    """Add filler after each run of coded data. That changes the pixels only if one was short."""
    parts, restarts = [], None  # How many the current scan has had.
    for segment in segments:
        marker = segment[1]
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
        parts.append(segment)
    return parts
