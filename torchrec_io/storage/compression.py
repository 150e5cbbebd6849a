"""Finding a file's compression from its content, and inflating it."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..codec.framing import payload_length
from .files import Source

try:
    from isal import isal_zlib as _fast_zlib  # About twice as fast, but not on every platform.
except ImportError:
    _fast_zlib = zlib  # type: ignore[misc]

WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
_INPUT, _OUTPUT = 1 << 17, 1 << 19


class InflateError(Exception):
    """Compressed data is damaged or cut short."""


def detect(head: bytes) -> str | None:
    """Return "GZIP", "ZLIB" or None for a file that begins with `head`."""
    # A plain file can begin with gzip's magic bytes (a 35,615-byte record does), so the header
    # CRC decides.
    if payload_length(head) is not None:
        return None
    if head.startswith(b"\x1f\x8b\x08"):
        return "GZIP"
    if len(head) > 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        # Two bytes are weak evidence: a small length with a damaged CRC is the likelier story.
        return "ZLIB" if any(head[3:8]) or head[2] == 3 else None
    return None


def inflate(source: Source, start: int = 0) -> Iterator[bytes]:
    """Yield the content from `start` on, in pieces of bounded size, up to any `InflateError`."""
    compression, fed = detect(source.head) or "", 0

    def inputs(bytewise: range) -> Iterator[bytes]:
        """Yield the file's bytes, singly at the offsets in `bytewise`. `fed` counts them."""
        nonlocal fed
        fed = 0
        for offset in range(0, source.size, source.read_size):
            piece = source.read(offset, source.read_size)
            while (at := fed - offset) < len(piece):
                part = piece[at : at + (1 if fed in bytewise else _INPUT)]
                fed += len(part)
                yield part

    def undelivered(bytewise: range, library: Any) -> Iterator[bytes]:
        nonlocal start
        end = 0
        for piece in _inflate(inputs(bytewise), compression, library):
            if (end := end + len(piece)) > start:
                yield piece[start - end :]
                start = end

    with suppress(_fast_zlib.error):  # type: ignore[arg-type]
        yield from undelivered(range(0), _fast_zlib)
        return
    # The call that failed lost its output. Start again, feeding a byte at a time near the damage,
    # and use zlib, which is the authority on what is valid.
    try:
        yield from undelivered(range(fed - 2 * _INPUT, fed + _INPUT), zlib)
    except zlib.error as error:
        raise InflateError(f"the {compression} data is damaged ({error})") from None


def _inflate(inputs: Iterator[bytes], compression: str, library: Any) -> Iterator[bytes]:
    """Make one pass over a compressed file, with zlib or isal."""
    member: Any = None  # A file may be several streams joined, any of them empty.
    for data in inputs:
        while True:
            if member is None:
                data = data.lstrip(b"\0")  # Padding, as tape and block devices leave it.
                if not data:
                    break
                if len(data) < _INPUT // 2:  # isal can misread a header that comes in parts.
                    data += next(inputs, b"")
                member = library.decompressobj(WINDOW_BITS[compression])
            output = member.decompress(data, _OUTPUT)
            if output:
                yield output
            if member.eof:
                data, member = member.unused_data, None
            elif not (data := member.unconsumed_tail) and len(output) < _OUTPUT:
                break
    if member is not None:
        raise InflateError(f"the {compression} data is cut short")
