"""One shard's index file: its formats (docs/formats.md), its names, and whether it is valid."""

import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from crc32c import crc32c

from ...codec.framing import FOOTER, FRAMING, HEADER, payload_length
from ...codec.interface import Array
from ...errors import CorruptRecordError, place
from ...storage import cache, compression
from ...storage.files import Location, Source, decode_text

MAGIC, VERSION = b"TIOINDEX", 1
_FIELDS = struct.Struct("<8sIIQQQqIII")
BODY = _FIELDS.size + 4
"""Where the offsets begin: one for each record's start, and one for the end of the last."""

_SPOT_CHECKS = 32

FOLDER = ".torchrec_io"
TEXT_SUFFIX = "idx"

_T = TypeVar("_T")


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
    entry: Path | None = None
    """The cache entry that holds the file, if one does."""

    @classmethod
    def open(cls, file: Source) -> Self | None:
        """Read the header. Returns None for a file that is damaged or of another format."""
        raw = read_latest(file, lambda file: file.read(0, BODY))
        if len(raw) < BODY or crc32c(raw[:-4]) != int.from_bytes(raw[-4:], "little"):
            return None
        magic, version, *fields = _FIELDS.unpack(raw[:-4])
        index = cls(file, Header(*fields))
        if (magic, version) != (cls.magic, VERSION) or not index.has_expected_size():
            return None
        return index if index.header.content_size < 2**63 else None

    def has_expected_size(self) -> bool:
        return self.file.size == BODY + 8 * (self.header.records + 1)

    def read(self, offset: int, size: int | None = None) -> bytes:
        return read_latest(self.file, lambda file: file.read(offset, size))

    def offsets(self, first: int, count: int) -> Array:
        return np.frombuffer(self.read(BODY + 8 * first, 8 * count), "<i8")

    def is_intact(self) -> bool:
        """Whether the body passes its checksum."""
        crc, size = 0, 4 * self.file.read_size
        for offset in range(BODY, self.file.size, size):
            crc = crc32c(self.read(offset, size), crc)
        return crc == self.header.body_crc

    def content_for(self, shard: Source) -> bytes | None:
        """Return the file as an index of this version of a shard, or None if it is unfit."""
        body = self.read(BODY)
        if crc32c(body) != self.header.body_crc:
            return None
        return _pack(self.magic, self.header._replace(file_version=shard.version)) + body

    def belongs_in_cache(self, shard: Source) -> bool:
        """Whether the index must be copied into the cache before it is used."""
        return self.file.location.is_remote

    def _has_fingerprint_of(self, shard: Source) -> bool:
        return self.header.file_size == shard.size and self.header.fingerprint == shard.fingerprint

    def is_current(self, shard: Source) -> bool:
        """Whether the index was built from this very version of the shard, not from a copy."""
        return self.header.file_version == shard.version and self._has_fingerprint_of(shard)

    def _fingerprint_suffices(self, shard: Source) -> bool:
        """Whether a matching size and fingerprint validate the index, without reading any record.

        They do for the very file that was indexed. They also do for a compressed file, which ends
        with a checksum of all its content.
        """
        return self.header.file_version == shard.version or bool(compression.detect(shard.head))

    def is_valid_for(self, shard: Source) -> bool:
        """Whether the index is valid for a shard, which may be a copy of the one indexed."""
        return self._has_fingerprint_of(shard) and (
            self._fingerprint_suffices(shard)
            or headers_match(shard, lambda i: self.offsets(i, 2), self.header.records)
        )


def read_latest(file: Source, read: Callable[[Source], _T]) -> _T:
    """Return `read(file)` for an index, or for the one of equal size that has replaced it.

    Nodes that share the data but no lock each write the same index, at any moment.
    """
    while True:
        try:
            return read(file)
        except (CorruptRecordError, OSError):  # NFS reports a replaced file as stale.
            latest = file.location.open()
            if not latest or latest.size != file.size or latest.version == file.version:
                raise
            file = latest


def encode(
    shard: Source, offsets: Array, damaged: int, magic: bytes = MAGIC, rest: Sequence[Any] = ()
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
        first_crc=_first_crc(shard, offsets),
        body_crc=body_crc,
    )
    return b"".join([_pack(magic, header), body, *rest])


def _pack(magic: bytes, header: Header) -> bytes:
    fields = _FIELDS.pack(magic, VERSION, *header)
    return fields + crc32c(fields).to_bytes(4, "little")


def _first_crc(shard: Source, offsets: Array) -> int:
    """Return the first record's stored payload CRC, or 0 for an empty or compressed shard."""
    if len(offsets) < 2 or offsets[1] < FRAMING or compression.detect(shard.head):
        return 0
    return int.from_bytes(shard.read(int(offsets[1]) - FOOTER, FOOTER), "little")


def headers_match(shard: Source, bounds: Callable[[int], Array], count: int) -> bool:
    """Spot-check record headers against an index. Reading a record checks its header anyway.

    `bounds(i)` gives the start and end of record `i`, of `count`. Remote shards are not checked.
    """
    if shard.location.is_remote:
        return True
    # Thousands of small shards should not take longer to check than to index.
    checks = min(count, _SPOT_CHECKS, 2 + shard.size // 4096)
    for number in range(checks):
        start, end = bounds((2 * number + 1) * count // (2 * checks)).tolist()
        if start < 0 or payload_length(shard.read(start, HEADER)) != end - start - FRAMING:
            return False
    return True


def raise_if_truncated(shard: Source, index: Index | None = None) -> None:
    """Raise if an index shows that a shard was truncated between two records."""
    # Such a file is well-formed, so nothing else can tell that records are lost.
    if (index := index or open_index(by_name(shard, Index.suffix))) is None:
        return
    header = index.header
    if shard.size >= header.file_size or not index.is_intact():
        return
    offsets = index.offsets(0, header.records + 1)
    kept = int(offsets.searchsorted(shard.size))
    ends_at_a_record = header.content_size == header.file_size and offsets[kept] == shard.size
    if shard.size == 0 or (ends_at_a_record and _first_crc(shard, offsets) == header.first_crc):
        raise CorruptRecordError(
            f"{place(shard.name, kept, shard.size)}: the file ends here, but its index "
            f"{index.file.name} has {header.records:,} records. Restore the file or, if it was "
            "shortened on purpose, run build_index again."
        )


def _stem(shard: Source) -> str:
    """Return the stem of an index's name: the shard's name, shortened if it is near the limit."""
    name = shard.location.basename
    return name if len(os.fsencode(name)) < 200 else f"{name[:40]}-{digest(name)}"


def digest(text: str) -> str:
    return cache.digest(text)[:16]


def by_name(shard: Source, suffix: str, folder: Location | None = None) -> Location:
    """Return the location of an index named after its shard, by default in `FOLDER` beside it."""
    return (folder or shard.location.parent / FOLDER) / f"{_stem(shard)}.{suffix}"


def in_folder(folder: Location, shard: Source, kind: type[Index] = Index) -> Location:
    """Return an index's location in a shared folder. The fingerprint separates equal names."""
    return folder / f"{_stem(shard)}.{shard.fingerprint:08x}.{kind.suffix}"


def open_index(location: Location, kind: type[Index] = Index) -> Index | None:
    try:
        file = location.open()
        return kind.open(file) if file else None
    except (OSError, CorruptRecordError):
        # A server may answer in any way for a file that it lacks, and another node may replace one.
        return None


def usage_of(indexes: Sequence[Index]) -> cache.Usage:
    """Return what keeps these indexes in the cache, which evicts one only after a day unused."""
    return cache.Usage([index.entry for index in indexes if index.entry], period=600)


def to_text(offsets: Array) -> bytes:
    lines = map("{} {}\n".format, offsets[:-1].tolist(), np.diff(offsets).tolist())
    return "".join(lines).encode()


def from_text(file: Source) -> Array:
    """Return the offsets in a DALI or tfrecord2idx index, which must list records end to end."""
    offsets, text = [0], read_latest(file, Source.read)
    for number, line in enumerate(decode_text(text).splitlines(), 1):
        if not (fields := line.split()):
            continue
        if len(fields) != 2 or not all(field.isdecimal() and len(field) < 19 for field in fields):
            problem = f'expected "offset size", but found {line[:40]!r}'
        elif int(fields[0]) != offsets[-1]:
            problem = f"the record starts at byte {int(fields[0]):,}, not at {offsets[-1]:,}"
        elif int(fields[1]) < FRAMING:
            problem = f"a size of {fields[1]} is less than a record's {FRAMING} framing bytes"
        else:
            offsets.append(offsets[-1] + int(fields[1]))
            continue
        raise CorruptRecordError(
            f"{file.name}, line {number}: {problem}. Leave out index= to have an index built."
        )
    return np.array(offsets, np.int64)
