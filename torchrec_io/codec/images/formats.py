"""Opens encoded images with Pillow, as leniently as TensorFlow about all but their pixels."""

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
_RESTARTS = range(0xD0, 0xD8)
_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 stay: they name the colour space.
_READ_AHEAD = 8  # The bytes that libjpeg wants to see beyond those that it needs.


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
            encoded = b"".join(_split_jpeg(encoded)[0])
        elif name == "PNG":
            encoded = _essential_chunks(encoded)
        yield _open(encoded, name)
    except PIL.Image.DecompressionBombError as error:
        raise Undecodable(
            f"holds too large an image. {error} Raise PIL.Image.MAX_IMAGE_PIXELS to read it."
        ) from None
    except (MemoryError, Undecodable):
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        reason = "its header is damaged" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise damaged(name, reason) from None


def _open(encoded: bytes, name: str) -> PIL.Image.Image:
    return PIL.Image.open(io.BytesIO(encoded), formats=[name])


def _essential_chunks(png: bytes) -> bytes:
    """Leave out a PNG's metadata, which Pillow refuses if it is large or damaged."""
    kept, at = [png[:8]], 8
    while (end := at + 12 + int.from_bytes(png[at : at + 4])) <= len(png):
        chunk, kind = png[at:end], png[at + 4 : at + 8]
        is_optional = kind.isalpha() and kind[:1].islower()
        if not is_optional or (
            kind == b"tRNS" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        ):
            kept.append(chunk)
        at = end
        if kind == b"IEND":
            break
    return b"".join([*kept, png[at:]])


def load_jpeg(jpeg: bytes, gray: bool, shrink: int) -> PIL.Image.Image:
    """Decode a JPEG at `1 / shrink` of its size; if `gray`, only its brightness.

    When coded data ends early at a marker, libjpeg warns and paints the rest gray. Pillow does not
    pass the warning on, so this finds out in other ways.
    """

    def load(content: bytes) -> PIL.Image.Image:
        image = _open(content, "JPEG")
        image.draft("L" if gray else None, (image.width // shrink, image.height // shrink))
        image.load()
        return image

    pieces, markers = _split_jpeg(jpeg)
    if PIL.ImageFile.LOAD_TRUNCATED_IMAGES:
        return load(b"".join(pieces))
    if _END not in markers:
        raise damaged("JPEG", "it is truncated")
    if len(pieces) == 2 and markers & _SEQUENTIAL:
        # With no marker after its one run of data, a decoder that wants more reports that.
        return load(pieces[0] + bytes(_READ_AHEAD))
    image = load(b"".join(pieces))
    if markers & {*_SEQUENTIAL, _PROGRESSIVE}:  # Arithmetic coding may end early by design.
        # Bytes that follow a run of data change the pixels only if it was short.
        padded = load(bytes(range(1, 255, 4)).join(pieces))
        if padded.tobytes() != image.tobytes():
            raise damaged("JPEG", INCOMPLETE)
    return image


def _split_jpeg(jpeg: bytes) -> tuple[list[bytes], set[int]]:
    """Cut a JPEG after each run of coded data, and list its markers. Metadata is left out."""
    pieces, markers = [], set()
    piece, at, in_scan = bytearray(jpeg[:2]), 2, False
    while _END not in markers and (found := _MARKER.search(jpeg, at)):
        start, end = found.span()
        if in_scan:
            pieces.append(bytes(piece) + jpeg[at:start].rstrip(b"\xff"))
            piece.clear()
        markers.add(marker := jpeg[end - 1])
        if marker != _END and marker not in _RESTARTS:
            end += int.from_bytes(jpeg[end : end + 2])
        if marker not in _METADATA:
            piece += jpeg[start:end]
        in_scan = marker == _START_OF_SCAN or (in_scan and marker in _RESTARTS)
        at = end
    return [*pieces, bytes(piece) + (jpeg[at:] if in_scan else b"")], markers
