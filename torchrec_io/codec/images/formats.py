"""Opens encoded images with Pillow, as leniently as TensorFlow about all but their pixels."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import PIL.Image

from ..interface import Undecodable
from . import jpeg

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
            encoded = jpeg.without_metadata(encoded)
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
        if not is_optional or (
            kind == b"tRNS" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        ):
            kept.append(chunk)
        at = end
        if kind == b"IEND":
            break
    return b"".join([*kept, png[at:]])
