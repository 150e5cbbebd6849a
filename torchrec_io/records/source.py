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
from ..storage.cache import inflated, quota
from ..storage.cache.retry import CacheGone
from ..storage.files import LocalFile, Source
from ..storage.progress import Report, with_progress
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
        copies = _copies(shards, sizes, copying)
        self._files = [copies.get(number, shard) for number, shard in enumerate(shards)]
        self._retry_at = time.time() + _RETRY_SECONDS if None in self._files else None
        self._faithful: set[tuple[int, int]] = set()

        stamps, shifts, self._entries = [], [], []
        for number, file in enumerate(self._files):
            if isinstance(file, LocalFile):
                stamps.append((file.location.path, file.size, file.version))
            elif file and file.mirror:
                stamps.append((str(file.mirror.path), -1, -1))
            else:
                continue
            shifts.append(file.mirror.shift if file.mirror else 0)
            if file.mirror or number in self.compressed:
                self._entries.append(os.path.dirname(stamps[-1][0]))
        self.table: FileTable | None = None
        if len(stamps) == len(shards):
            # The cache must be able to free what it evicts, so its files are never kept open.
            self.table = FileTable(stamps) if self._entries else OpenFiles(stamps)
        self._shifts, self.has_mirrors = np.array(shifts, np.int64), any(shifts)
        self._usage = cache.Usage(self._entries)
        self._usage.mark()

    def admit(self, records: Records) -> None:
        """Open and revalidate the records' shards, and mark them as used."""
        if isinstance(self.table, OpenFiles):
            self.table.prepare(records)
        if self.compressed:
            for number in self.compressed.intersection(records.files.tolist()):
                self._shards[number].check_unchanged()
        if self._entries:
            self._usage.mark()

    def in_files(self, records: Records) -> tuple[Ranges, Check] | None:
        if self.table is None:
            return None
        files, _, offsets, sizes = records.table[:4]
        if not self.has_mirrors:
            return Ranges(self.table, files, offsets, sizes), records.pending
        # Only a payload's checksum shows that a mirror has all of it.
        return Ranges(self.table, files, offsets + self._shifts[files], sizes), Check.PAYLOADS

    def read_into(self, records: Records) -> None:
        if (bad := self._fill(records, records.pending)) is not None:
            self.vet(int(records.files[bad]), int(records.offsets[bad]), int(records.sizes[bad]))
            raise records.damage(bad)

    def _fill(self, records: Records, level: Check) -> int | None:
        """Fill `records.data`. Returns the first record that fails the check, if any does."""
        engine = codec.active()
        if self.table is not None and not self.has_mirrors:
            ranges = Ranges(self.table, records.files, records.offsets, records.sizes)
            status, at = engine.read(ranges, level, records.data)
            if status not in (0, READ_DAMAGED):
                raise self._failure(records.files[at], status)
            return at if status else None
        if self._retry_at is not None and time.time() > self._retry_at:
            raise CacheGone("There may be room for the inflated copies by now.")
        # Parts of records have no checksum by which to tell a hole.
        rest = self._lacking(records) if self.table and level else np.arange(len(records))
        wanted = records[rest]
        self._fetch(wanted)
        bad = engine.check(wanted.data, wanted.starts, wanted.ends, level)
        return None if bad is None else int(rest[bad])

    def _lacking(self, records: Records) -> Array:
        """Read the records that the local files have, and return the positions of the others."""
        assert self.table is not None
        read, lacking, first = codec.active().read, [], 0
        files, sizes = records.files, records.sizes
        offsets = records.offsets + self._shifts[files]
        while first < len(records):
            ranges = Ranges(self.table, files[first:], offsets[first:], sizes[first:])
            status, at = read(ranges, Check.PAYLOADS, records.data[records.starts[first] :])
            if not status:
                break
            if status != READ_DAMAGED and isinstance(self._files[files[first + at]], LocalFile):
                raise self._failure(files[first + at], status)
            lacking.append(first + at)
            first += at + 1
        return np.array(lacking, np.int64)

    def _failure(self, number: int, status: int) -> Exception:
        file = self._files[number]
        assert isinstance(file, LocalFile)
        if number in self.compressed:
            return CacheGone(f"The inflated copy {file.name} is unreadable.")
        return file.error_for(status)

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
                if status := file.try_read_into(span, offset):
                    raise self._failure(number, status)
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
        if number not in self.compressed or (number, offset) in self._faithful:
            return
        if isinstance(copy, LocalFile):
            found, original = np.empty((2, size), np.uint8)
            if status := copy.try_read_into(found, offset):
                raise self._failure(number, status)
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


def _copies(
    shards: list[Source], sizes: dict[int, int], copying: Copying
) -> dict[int, Source | None]:
    """Return, for each of these shards, its inflated copy if it can have one."""
    copies: dict[int, Source | None] = dict.fromkeys(sizes)
    if copying != "never":
        copies = {number: inflated.find(shards[number], size) for number, size in sizes.items()}
    missing = [number for number, copy in copies.items() if copy is None]
    if missing and copying != "never":
        uncopied = [shards[number] for number in missing]
        tenant = quota.Tenant(next(cache.entries(shard.identity)) for shard in shards)
        if copying == "required":
            inflated.check_disk_space(uncopied, sum(sizes[n] for n in missing), tenant)
        else:
            tenant.was_evicted()

        def create(i: int, report: Report) -> LocalFile | None:
            try:
                return inflated.create(uncopied[i], sizes[missing[i]], report, tenant)
            except OSError:
                if copying == "required":
                    raise
                return None

        made = with_progress("Inflating", uncopied, create)
        copies.update(zip(missing, made, strict=True))
    if None in copies.values():
        warn(
            f"The cache has no room for all the inflated shards, {sum(sizes.values()):,} bytes. "
            "Those left out are inflated again for each batch, which is very slow. Raise "
            "TORCHREC_IO_CACHE_BYTES, free some disk, or use TFRecordStream, which needs no copy."
        )
    return copies
