"""Recognises what kind of file a bytes value holds, by its content and with no codec."""

import re
from contextlib import suppress

from ..codec.images.formats import format_of, opened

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
