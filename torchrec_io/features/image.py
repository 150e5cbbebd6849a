"""An encoded image."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import PIL.features
import PIL.Image

from ..codec import memory
from ..codec.interface import Array
from . import dtypes
from .blob import Blob, each_blob
from .spec import Context, as_shape
from .values import Values

_HAS_TURBO = PIL.features.check_feature("libjpeg_turbo")
_CHANNELS = {"RGB": 3, "RGBA": 4, "L": 1, "LA": 2, "I;16": 1, "RGB;16": 3, "RGBA;16": 4}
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


@dataclass(frozen=True, eq=False, repr=False)
class Image(Blob):
    """One encoded image, decoded to uint8 `[C, H, W]`. The format is found from the bytes.

    Args:
        mode: "RGB", "RGBA", "L" or "LA"; other images are converted. "I;16" (gray), "RGB;16" and
            "RGBA;16" keep the depth of a 16-bit PNG, as uint16.
        size: Resizes to `(height, width)`, bilinearly and with antialiasing.
        default: Serves for a missing or empty feature: an encoded image, or pixel values.
        pad: Pads a batch's images with this value, below and to the right, to the largest.
        stack: False makes a batch a list.
        key: The name in the file, if it is not the name in `features`.

    Example:
        >>> features = {"photo": tio.Image("L", size=(4, 6))}
        >>> tio.TFRecordDataset("train.tfrecord", features)[0]["photo"].shape
        torch.Size([1, 4, 6])
    """

    mode: str = "RGB"
    _: KW_ONLY
    size: Any = None

    def __post_init__(self) -> None:
        if self.mode not in _CHANNELS:
            raise ValueError(f"mode must be one of {', '.join(_CHANNELS)}, not {self.mode!r}.")
        if self.size is not None:
            rule = "size is (height, width)"
            self._set("size", as_shape(self.size, lambda n: isinstance(n, int) and n > 0, rule))
            if len(self.size) != 2:
                raise ValueError(f"Bad shape {self.size}: {rule}.")
        super().__post_init__()

    @property
    def _dtype(self) -> str:
        return "uint16" if self.mode.endswith("16") else "uint8"

    @property
    def _shape(self) -> tuple[int | None, ...]:
        return _CHANNELS[self.mode], *(self.size or (None, None))

    def _decode_blobs(self, data: Array, spans: Array, context: Context) -> Values:
        return each_blob(self._decode_one, data, spans, context.allocate)

    def _decode_one(self, blob: Array) -> Array:
        encoded = blob.tobytes()
        with opened(encoded) as image:
            is_usual = image.format == "JPEG" and image.mode == self.mode == "RGB" and not self.size
            if is_usual and (decoded := _jpeg_planes(encoded, *image.size)) is not None:
                return decoded
            if self._dtype == "uint16":
                planes = _deep_planes(image, encoded, self.mode)
                return np.stack([_pixels(self._resize(plane)) for plane in planes]).astype("u2")
            if image.mode.startswith("I;16"):  # Pillow's own conversion would clip at 255.
                image = PIL.Image.fromarray((_pixels(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("it has 32-bit pixels")
            if image.mode == "P" and "transparency" in image.info:
                image = image.convert("RGBA")
            if image.mode != self.mode:
                image = image.convert(self.mode)
            pixels = _pixels(self._resize(image))
        return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)

    def _resize(self, image: PIL.Image.Image) -> PIL.Image.Image:
        if self.size is None:
            return image
        return image.resize(self.size[::-1], PIL.Image.Resampling.BILINEAR)

    def _encode_blob(self, value: Any, siblings: dict[str, list[int]]) -> bytes:
        if isinstance(value, bytes | bytearray | memoryview):
            with opened(bytes(value)):
                return bytes(value)
        if not isinstance(value, PIL.Image.Image):
            pixels = dtypes.exactly(value, dtypes.DTYPES[self._dtype])
            pixels = pixels[None] if pixels.ndim == 2 else pixels
            if pixels.ndim != 3 or len(pixels) != _CHANNELS[self.mode]:
                raise ValueError(f"its shape is {pixels.shape}, not [{self._shape[0]}, H, W]")
            if self.mode in ("RGB;16", "RGBA;16"):
                raise ValueError("Pillow cannot write 16-bit colour, so pass an encoded PNG")
            value = PIL.Image.fromarray(
                pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
            )
        out = io.BytesIO()
        (value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value).save(out, "PNG")
        return out.getvalue()


def format_of(encoded: bytes) -> str | None:
    return next((name for start, name in _SIGNATURES.items() if encoded.startswith(start)), None)


@contextmanager
def opened(encoded: bytes) -> Iterator[PIL.Image.Image]:
    """Open an image, and turn whatever goes wrong with it into a ValueError."""
    name = format_of(encoded)
    if name is None:
        raise ValueError(
            f"is no encoded image: it begins {encoded[:8]!r}. For raw pixels use Raw; for an "
            "optional image, default=."
        )
    try:
        yield PIL.Image.open(io.BytesIO(encoded), formats=[name])
    except PIL.Image.DecompressionBombError as error:
        raise ValueError(
            f"holds too large an image. {error} Raise PIL.Image.MAX_IMAGE_PIXELS to read it."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        reason = "its header is damaged" if isinstance(error, PIL.UnidentifiedImageError) else error
        raise ValueError(
            f"holds a {name} image that cannot be decoded: {reason}. Fixed(bytes) reads it as is."
        ) from None


def _pixels(image: PIL.Image.Image) -> Array:
    return np.asarray(image)


def _jpeg_planes(encoded: bytes, width: int, height: int) -> Array | None:
    """Decode a colour JPEG to `[3, H, W]`, sparing the copies that Pillow makes under the GIL."""
    if not _HAS_TURBO:  # Only libjpeg-turbo writes four bytes a pixel.
        return None
    size = 4 * width * height
    pixels = memory.empty_bytes(size + 4)
    target = PIL.Image.frombuffer("RGBX", (width, height), pixels, "raw", "RGBX", 0, 1)
    try:
        target.frombytes(encoded, "jpeg", "RGBX", "")
    except ValueError:
        return None  # The usual way words the error, and honours LOAD_TRUNCATED_IMAGES.
    if not target.readonly:  # Pillow has made itself a copy, and decoded into that.
        return None
    planes = memory.empty((3, height * width), pixels.dtype)
    for channel, plane in enumerate(planes):
        # Narrowing words to their first byte is vectorised, and a strided copy is not.
        np.copyto(plane, pixels[channel : channel + size].view("<u4"), casting="unsafe")
    return planes.reshape(3, height, width)


def _deep_planes(image: Any, encoded: bytes, mode: str) -> list[PIL.Image.Image]:
    """Return a 16-bit image's channels, each as a 32-bit image."""
    if mode == "I;16" and image.mode.startswith("I;16"):
        pixels = _pixels(image)[..., None]
    elif image.format == "PNG" and image.tile[0].args == f"{mode}B":
        # Pillow keeps the high byte of each sample. Told the other byte order, it keeps the low.
        low: Any = PIL.Image.open(io.BytesIO(encoded), formats=["PNG"])
        low.tile = [tile._replace(args=f"{mode}L") for tile in low.tile]
        pixels = _pixels(image).astype(np.uint16) << 8 | _pixels(low)
    else:
        raise ValueError(f"it is {image.mode}, and mode {mode!r} reads only that 16-bit layout")
    return [PIL.Image.fromarray(plane.astype(np.int32)) for plane in pixels.transpose(2, 0, 1)]
