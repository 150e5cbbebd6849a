"""Checking whether an index is still valid for its shard."""

from collections.abc import Callable

from ...codec.interface import FOOTER, FRAMING, HEADER, Array
from ...codec.reference import payload_length
from ...errors import CorruptRecordError, place
from ...storage import compression
from ...storage.files import Source
from .format import Index
from .locations import by_name, open_index

_SPOT_CHECKS = 32


def _has_same_fingerprint(index: Index, shard: Source) -> bool:
    return index.header.file_size == shard.size and index.header.fingerprint == shard.fingerprint


def is_current(index: Index, shard: Source) -> bool:
    """Whether an index was built from this very version of the shard, not from a copy."""
    return index.header.file_version == shard.version and _has_same_fingerprint(index, shard)


def fingerprint_suffices(index: Index, shard: Source) -> bool:
    """Whether a matching size and fingerprint validate an index, without reading any record.

    They do for the very file that was indexed. They also do for a compressed file, which ends with
    a checksum of all its content.
    """
    return index.header.file_version == shard.version or compression.detect(shard.head) is not None


def is_valid_for(index: Index, shard: Source) -> bool:
    """Whether an index is valid for a shard, which may be a copy of the one that was indexed."""
    if not _has_same_fingerprint(index, shard):
        return False
    if fingerprint_suffices(index, shard):
        return True
    return headers_match(shard, lambda i: index.offsets(i, 2), index.header.records)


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


def first_crc(shard: Source, first_end: Array) -> int:
    """Return the first record's stored payload CRC, or 0 for an empty or compressed shard."""
    if not len(first_end) or first_end[0] < FRAMING or compression.detect(shard.head):
        return 0
    return int.from_bytes(shard.read(int(first_end[0]) - FOOTER, FOOTER), "little")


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
    if shard.size == 0 or (
        header.content_size == header.file_size
        and offsets[kept] == shard.size
        and first_crc(shard, offsets[1:2]) == header.first_crc
    ):
        raise CorruptRecordError(
            f"{place(shard.name, kept, shard.size)}: the file ends here, but its index "
            f"{index.file.name} has {header.records:,} records. Restore the file or, if it was "
            "shortened on purpose, run build_index again."
        )
