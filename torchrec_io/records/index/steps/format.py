"""The file format of one shard's step index (docs/formats.md).

The file begins as a record index does, so the same checks tell whether it is stale. The rest is a
tree of pieces, each of which gives the place and checksum of some bytes. An episode's piece holds
an entry for each of its keys; an entry leads to a table of pieces; and those hold the key's values,
in protobuf's encoding. Damage anywhere on the way makes some piece fail its checksum.
"""

import hashlib
from functools import lru_cache

import numpy as np

from .... import codec
from ....codec.framing import FOOTER, Check, FileTable, Ranges
from ....codec.interface import Array
from ....storage.files import LocalFile, Source
from ....storage.threads import in_threads
from ...spans import gathered
from ..format import BODY, Index

PIECE = np.dtype([("offset", "<i8"), ("size", "<u4"), ("crc", "<u4"), ("in_shard", "u1")])
"""Some bytes of the inflated shard or, if not `in_shard`, of the index's heap.

An episode's own piece is always in the heap, so there `in_shard` marks a damaged record instead.
"""

ENTRY = np.dtype(
    [
        ("key", "<u8"),
        ("table", "<i8"),  # Where its pieces are listed, in the heap.
        ("count", "<u4"),  # Values or, for a feature list, steps.
        ("per_piece", "<u4"),  # How many of those each piece but the last holds.
        ("kinds", "u1"),  # `1 << kind`, for each kind that it holds.
    ]
)

_CONCURRENT_REQUESTS = 4  # For each shard, of which many are checked at once.


@lru_cache(maxsize=4096)
def key_id(name: bytes, is_list: bool) -> int:
    """Return the hash that stands for a feature's name in an `ENTRY`."""
    return int.from_bytes(hashlib.sha256(bytes([is_list]) + name).digest()[:8], "little")


class StepIndex(Index):
    """An index that also compares every record's CRC in a copied shard.

    It holds values, so equal sizes do not show that it fits a copy. The comparison takes a read for
    each record, so for a remote shard it waits until the index is copied into the cache.
    """

    magic = b"TIOSTEPS"
    suffix = "steps"

    @property
    def _footers_at(self) -> int:
        return BODY + 8 * (self.header.records + 1)

    @property
    def episodes_at(self) -> int:
        """The offset of the table that has a piece for each record."""
        return self._footers_at + 4 * self.header.records

    @property
    def heap_at(self) -> int:
        return self.episodes_at + PIECE.itemsize * self.header.records

    def has_expected_size(self) -> bool:
        return self.file.size >= self.heap_at

    def is_valid_for(self, shard: Source) -> bool:
        if not super().is_valid_for(shard):
            return False
        return self.belongs_in_cache(shard) or self._has_payloads_of(shard)

    def belongs_in_cache(self, shard: Source) -> bool:
        is_copy = self.header.file_version != shard.version
        return self.file.location.is_remote or (is_copy and shard.location.is_remote)

    def content_for(self, shard: Source) -> bytes | None:
        content = super().content_for(shard)
        return content if content and self._has_payloads_of(shard) else None

    def _has_payloads_of(self, shard: Source) -> bool:
        """Whether each record of the shard has the payload CRC that the index has stored."""
        if self._fingerprint_suffices(shard):
            return True
        places = self.offsets(1, self.header.records) - FOOTER
        if ((places < 0) | (places > shard.size - FOOTER)).any():
            return False
        return _footers(shard, places) == self.read(self._footers_at, FOOTER * len(places))


def _footers(shard: Source, places: Array) -> bytes | None:
    """Read the payload CRCs at these offsets. Returns None if a local shard cannot be read."""
    if isinstance(shard, LocalFile):
        table = FileTable([(shard.location.path, shard.size, -1)])
        ranges = Ranges(table, np.zeros_like(places), places, np.full_like(places, FOOTER))
        out = np.empty(FOOTER * len(places), np.uint8)
        status, _ = codec.active().read(ranges, Check.NOTHING, out)
        return None if status else out.tobytes()

    def fetch(group: Array) -> bytes:
        starts = group - group.min()
        span = shard.read(int(group.min()), int(starts.max()) + FOOTER)
        return gathered(np.frombuffer(span, np.uint8), starts, starts + FOOTER).tobytes()

    # Footers in the same megabyte share a request.
    groups = np.split(places, 1 + np.flatnonzero(np.diff(places >> 20))) if len(places) else []
    return b"".join(in_threads(fetch, groups, _CONCURRENT_REQUESTS))
