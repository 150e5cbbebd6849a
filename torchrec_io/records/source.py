"""Where a dataset's records are really read: in each shard, its inflated copy, or its mirror."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import numpy as np

from .. import codec
from ..codec import memory
from ..codec.framing import READ_DAMAGED, Check, FileTable, Ranges
from ..codec.interface import Array
from ..errors import warn
from ..storage import cache
from ..storage.cache import CacheGone, inflated
from ..storage.files import LocalFile, Source
from ..storage.threads import in_threads
from .open_files import OpenFiles
from .records import Records

_CONCURRENT_REQUESTS = 64
_GAP = 1 << 16  # Reading this much that is not wanted beats making another request.
_RETRY_SECONDS = 60

Copying = Literal["required", "if possible", "never"]


class ShardFiles:
    """The files that hold some shards' records. It is a `RecordSource`.

    When the cache changes, a reader makes a new one, so that another thread or a fork never sees
    half of the change.

    Attributes:
        table: If every shard has a local file, those. A mirror may lack any record, which then
            fails its checksum.
        compressed: The numbers of the shards that are read from inflated copies.
    """

    def __init__(self, shards: list[Source], sizes: dict[int, int], copying: Copying) -> None:
        """`sizes` has the size of each inflated copy, by the shard's number."""
        self._shards, self.compressed = shards, set(sizes)
        copies: dict[int, inflated.Copy | None] = dict.fromkeys(sizes)
        if copying != "never":
            copies = inflated.ensure(shards, sizes, is_required=copying == "required")
        self._files = [copies.get(number, shard) for number, shard in enumerate(shards)]
        self._retry_at = time.time() + _RETRY_SECONDS if None in self._files else None
        if self._retry_at is not None:
            warn(
                "The cache has no room for all the inflated shards, "
                f"{sum(sizes.values()):,} bytes. Those left out are inflated again for each batch, "
                "which is very slow. Raise TORCHREC_IO_CACHE_BYTES, free some disk, or use "
                "TFRecordStream, which needs no copy."
            )
        self._faithful: set[tuple[int, int]] = set()

        stamps, shifts, entries = [], [], []
        for number, file in enumerate(self._files):
            if isinstance(file, LocalFile):
                stamps.append((file.location.path, file.size, file.version))
            elif file and file.mirror:
                stamps.append((str(file.mirror.path), -1, -1))
            else:
                continue
            shifts.append(file.mirror.shift if file.mirror else 0)
            if file.mirror or number in self.compressed:
                entries.append(os.path.dirname(stamps[-1][0]))
        self.table: FileTable | None = None
        if len(stamps) == len(shards):
            # The cache must be able to free what it evicts, so its files are never kept open.
            self.table = FileTable(stamps) if entries else OpenFiles(stamps)
        self._shifts, self.has_mirrors = np.array(shifts, np.int64), any(shifts)
        self._usage = cache.Usage(entries)
        self._usage.mark()

    def admit(self, records: Records) -> tuple[Ranges, Check] | None:
        """Open and revalidate the records' shards. If local, return where to read and check."""
        if isinstance(self.table, OpenFiles):
            self.table.prepare(records)
        if self.compressed:
            for number in self.compressed.intersection(records.files.tolist()):
                self._shards[number].check_unchanged()
        self._usage.mark()
        return self._in_files(records)

    def _in_files(self, records: Records) -> tuple[Ranges, Check] | None:
        if self.table is None:
            return None
        files, offsets, sizes = records.files, records.offsets, records.sizes
        if not self.has_mirrors:
            return Ranges(self.table, files, offsets, sizes), records.pending
        # Only a payload's checksum shows that a mirror has all of it.
        return Ranges(self.table, files, offsets + self._shifts[files], sizes), Check.PAYLOADS

    def read_into(self, records: Records) -> None:
        if self._retry_at is not None and time.time() > self._retry_at:
            raise CacheGone("There may be room for the inflated copies by now.")
        if not (lacking := self._read_local(records)):
            return
        rest = records[np.array(lacking)]
        self._fetch(rest)
        bad = codec.active().check(rest.data, rest.starts, rest.ends, rest.pending)
        if bad is not None:
            self.vet(int(rest.files[bad]), int(rest.offsets[bad]), int(rest.sizes[bad]))
            raise rest.damage(bad)

    def _read_local(self, records: Records) -> list[int]:
        """Read the records that are sound in the local files. Returns the others' positions."""
        found = self._in_files(records)
        # Parts of records have no checksum by which to tell a hole.
        if found is None or (self.has_mirrors and not records.pending):
            return list(range(len(records)))
        ranges, level = found
        out = records.data
        lacking: list[int] = []
        while True:
            status, at = codec.active().read(ranges, level, out)
            if not status:
                return lacking
            file = self._files[ranges.files[at]]
            if status != READ_DAMAGED and isinstance(file, LocalFile):
                raise file.error_for(status)
            lacking.append(len(records) - len(ranges.files) + at)
            out = out[ranges.sizes[: at + 1].sum() :]
            ranges = Ranges(ranges.table, *(column[at + 1 :] for column in ranges[1:]))

    def _fetch(self, records: Records) -> None:
        files, _, offsets, sizes, _, starts = records.table.tolist()
        targets = [records.data[at : at + size] for at, size in zip(starts, sizes, strict=True)]
        copies: list[tuple[Array, Array]] = []
        tasks: list[Callable[[], None]] = []
        uncopied: dict[int, list[tuple[Array, int]]] = {}
        for group in _neighbours(records):
            number, offset, span = files[group[0]], offsets[group[0]], targets[group[0]]
            if len(group) > 1:  # One alone is read in place.
                span = memory.empty_bytes(max(offsets[i] + sizes[i] for i in group) - offset)
                copies += [(targets[i], span[offsets[i] - offset :][: sizes[i]]) for i in group]
            file = self._files[number]
            if file is None:
                uncopied.setdefault(number, []).append((span, offset))
            elif isinstance(file, LocalFile):
                file.read_into(span, offset)
            elif not len(span):
                tasks += [] if file.mirror else [file.check_unchanged]
            elif not (file.mirror and file.mirror.read_cached(span, offset)):
                tasks.append(partial(file.read_into, span, offset))
        for number, ranges in uncopied.items():
            tasks.append(partial(inflated.read_without_copy, self._shards[number], ranges))
        in_threads(lambda task: task(), tasks, _CONCURRENT_REQUESTS)
        for target, part in copies:
            target[:] = part

    def vet(self, number: int, offset: int, size: int) -> None:
        """Given a range that fails its checksum, raise `CacheGone` if only the copy is to blame."""
        copy = self._files[number]
        if isinstance(copy, inflated.Copy) and (number, offset) not in self._faithful:
            found, original = np.empty((2, size), np.uint8)
            copy.read_into(found, offset)
            inflated.read_without_copy(self._shards[number], [(original, offset)])
            if not np.array_equal(found, original):
                with suppress(OSError):
                    os.unlink(copy.location.path)
                raise CacheGone(f"The inflated copy {copy.name} is damaged.")
            self._faithful.add((number, offset))


def _neighbours(records: Records) -> list[list[int]]:
    """Group the records that are so close together that they are best read as one span."""
    files, _, offsets, sizes = records.table[:4].tolist()
    groups: list[list[int]] = []
    reach = 0
    for i in np.lexsort((records.offsets, records.files)).tolist():
        if not groups or files[i] != files[groups[-1][0]] or offsets[i] > reach + _GAP:
            groups.append([])
            reach = 0
        groups[-1].append(i)
        reach = max(reach, offsets[i] + sizes[i])
    return groups
