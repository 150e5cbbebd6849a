"""The file format of one shard's step index (docs/formats.md).

The file begins as a record index does, so the same checks tell whether it is stale. The rest is a
tree of pieces, each of which gives the place and checksum of some bytes. An episode's piece holds
an entry for each of its keys; an entry leads to a table of pieces; and those hold the key's values,
in protobuf's encoding. Damage anywhere on the way makes some piece fail its checksum.
"""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ....codec.interface import Array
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


@lru_cache(maxsize=4096)
def key_id(name: bytes, is_list: bool) -> int:
    """Return the hash that stands for a feature's name in an `ENTRY`."""
    return int.from_bytes(hashlib.sha256(bytes([is_list]) + name).digest()[:8], "little")


@dataclass(frozen=True)
class StepIndex(Index):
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

    def footers(self) -> Array:
        """Return each record's stored payload CRC."""
        return np.frombuffer(self.file.read(self._footers_at, 4 * self.header.records), "<u4")
