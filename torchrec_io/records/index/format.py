"""The native file format of one shard's index (docs/formats.md)."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from crc32c import crc32c

from ...codec.interface import Array
from ...storage.files import Source

MAGIC, VERSION = b"TIOINDEX", 1
_FIELDS = struct.Struct("<8sIIQQQqIII")
BODY = _FIELDS.size + 4
"""Where the offsets begin: one for each record's start, and one for the end of the last."""


class Header(NamedTuple):
    damaged: int
    """How many of the records are really damaged stretches. Only a skipping stream accepts any."""
    records: int
    content_size: int
    """The shard's size after inflating."""
    file_size: int
    file_version: int
    fingerprint: int
    first_crc: int
    """The first record's stored payload CRC, to tell a file that was cut from a new one."""
    body_crc: int


@dataclass(frozen=True)
class Index:
    """An open index file, whose header has been read and checked."""

    magic: ClassVar[bytes] = MAGIC
    suffix: ClassVar[str] = "index"
    """The file's extension beside the data, and its whole name in the cache."""

    file: Source
    header: Header

    @classmethod
    def open(cls, file: Source) -> Self | None:
        """Read the header. Returns None for a file that is damaged or of another format."""
        raw = file.read(0, BODY)
        if len(raw) < BODY or crc32c(raw[:-4]) != int.from_bytes(raw[-4:], "little"):
            return None
        magic, version, *fields = _FIELDS.unpack(raw[:-4])
        index = cls(file, Header(*fields))
        if (magic, version) != (cls.magic, VERSION) or not index.has_expected_size():
            return None
        return index if index.header.content_size < 2**63 else None

    def has_expected_size(self) -> bool:
        return self.file.size == BODY + 8 * (self.header.records + 1)

    def offsets(self, first: int, count: int) -> Array:
        return np.frombuffer(self.file.read(BODY + 8 * first, 8 * count), "<i8")

    def is_intact(self, content: bytes | None = None) -> bool:
        """Whether the body passes its checksum. Pass `content` if the file is already read."""
        if content is not None:
            return crc32c(memoryview(content)[BODY:]) == self.header.body_crc
        crc, buffer = 0, np.empty(min(4 * self.file.read_size, self.file.size), np.uint8)
        for offset in range(BODY, self.file.size, len(buffer)):
            piece = buffer[: self.file.size - offset]
            self.file.read_into(piece, offset)
            crc = crc32c(piece.data, crc)
        return crc == self.header.body_crc


def encode(
    shard: Source,
    offsets: Array,
    first_crc: int,
    damaged: int = 0,
    magic: bytes = MAGIC,
    rest: Sequence[bytes] = (),
) -> bytes:
    """Return an index file. A step index has another `magic`, and `rest` after the offsets."""
    body = offsets.astype("<i8", copy=False).data
    body_crc = crc32c(body)
    for part in rest:
        body_crc = crc32c(part, body_crc)
    header = Header(
        damaged=damaged,
        records=len(offsets) - 1,
        content_size=int(offsets[-1]),
        file_size=shard.size,
        file_version=shard.version,
        fingerprint=shard.fingerprint,
        first_crc=first_crc,
        body_crc=body_crc,
    )
    return b"".join([pack(magic, shard, header), body, *rest])


def pack(magic: bytes, shard: Source, header: Header) -> bytes:
    """Return a header's bytes, with the version of `shard` as its `file_version`."""
    fields = _FIELDS.pack(magic, VERSION, *header._replace(file_version=shard.version))
    return fields + crc32c(fields).to_bytes(4, "little")
