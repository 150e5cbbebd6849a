"""Finds or builds each shard's step index, in the places that serve for the record index."""

import warnings

import numpy as np

from .... import codec
from ....codec.interface import FOOTER, READ_OK, Array, Check, FileTable
from ....storage.files import LocalFile, Source
from ....storage.progress import Report
from ....storage.threads import in_threads
from ...spans import gathered
from .. import format as index_format
from ..find import Indexer
from ..format import BODY, Index, fingerprint_suffices, is_valid_for
from .build import build
from .format import StepIndex

_CONCURRENT_REQUESTS = 4  # For each shard, of which many are checked at once.


class StepIndexer(Indexer):
    """An `Indexer` for step indexes, which also compares every record's CRC in a copied shard.

    A step index holds values, so equal sizes do not show that it fits a copy. The comparison takes
    a read for each record, so for a remote shard the index is then kept in the cache.
    """

    kind = StepIndex

    def __init__(self, records: Indexer, allow_damage: bool) -> None:
        """Use the shards and folder of `records`, but not its text indexes, which lack steps."""
        super().__init__(records.shards, None, records._limit, None, allow_damage=allow_damage)
        self._folder = records._folder

    def _scan(self, shard: Source, report: Report) -> bytes:
        return build(shard, self._limit, self._allow_damage, report)

    def _is_valid_for(self, index: Index, shard: Source) -> bool:
        if not is_valid_for(index, shard):
            return False
        return self._belongs_in_cache(index, shard) or _has_same_payloads(index, shard)

    def _belongs_in_cache(self, index: Index, shard: Source) -> bool:
        is_copy = index.header.file_version != shard.version
        return index.file.location.is_remote or (is_copy and shard.location.is_remote)

    def _downloaded(self, index: Index, shard: Source) -> bytes | None:
        content = index.file.read()
        if index.is_intact(content) and _has_same_payloads(index, shard):
            return index_format.pack(index.magic, shard, index.header) + content[BODY:]
        warnings.warn(self._outdated(index), stacklevel=1)
        return None


def _has_same_payloads(index: Index, shard: Source) -> bool:
    """Whether each record of the shard has the payload CRC that the index has stored."""
    if fingerprint_suffices(index, shard):
        return True
    assert isinstance(index, StepIndex)
    places = index.offsets(1, index.header.records) - FOOTER
    if ((places < 0) | (places > shard.size - FOOTER)).any():
        return False
    if not isinstance(shard, LocalFile):
        # Footers in the same megabyte share a request.
        groups = np.split(places, 1 + np.flatnonzero(np.diff(places >> 20))) if len(places) else []
        found = in_threads(lambda group: _footers(shard, group), groups, _CONCURRENT_REQUESTS)
        return b"".join(found) == index.footers().tobytes()
    out, table = np.empty(len(places), "<u4"), FileTable([(shard.location.path, shard.size, -1)])
    files, sizes = np.zeros_like(places), np.full_like(places, FOOTER)
    status, _ = codec.active().read(table, files, places, sizes, Check.NOTHING, out.view(np.uint8))
    return status == READ_OK and np.array_equal(out, index.footers())


def _footers(shard: Source, places: Array) -> bytes:
    starts = places - places.min()
    span = shard.read(int(places.min()), int(starts.max()) + FOOTER)
    return gathered(np.frombuffer(span, np.uint8), starts, starts + FOOTER).tobytes()
