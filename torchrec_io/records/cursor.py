"""Reading one stretch of one shard, in order."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..codec.framing import Check, payload_length
from ..codec.interface import Array
from ..errors import CorruptRecordError, place
from ..storage.compression import detect
from ..storage.discovery.patterns import Selection
from ..storage.threads import Executor, Prefetch
from .index.format import Index, raise_if_truncated, usage_of
from .records import Records, warn_of
from .scanner import Scanner
from .source import ShardFiles

_LARGE = 1 << 20  # A remote record of this size takes longer to download than a request does.


class Piece(NamedTuple):
    """Of a shard's records `start` to `stop`, those whose number is `turn` modulo `sharers`."""

    shard: int
    start: int
    stop: int | None
    sharers: int = 1
    turn: int = 0


@dataclass
class Shards:
    """What all of a stream's cursors share."""

    selection: Selection
    indexes: list[Index] | None
    max_record_bytes: int
    skip_damage: bool
    verify: bool

    def __post_init__(self) -> None:
        self.names = [shard.name for shard in self.selection.shards]
        self.source = ShardFiles(self.selection.shards, {}, "never")
        self.usage = usage_of(self.indexes or [])

    def can_defer(self, shard: int) -> bool:
        """Whether records can be taken by their headers alone, and their bytes fetched later."""
        source = self.selection.shards[shard]
        if self.skip_damage or detect(source.head):
            return False
        return not source.location.is_remote or (payload_length(source.head) or 0) >= _LARGE

    def count(self, shard: int) -> int | None:
        if self.selection.counts is not None:
            return self.selection.counts[shard]
        return None if self.indexes is None else self.indexes[shard].header.records


class Cursor:
    """Yields a piece's records. How reads happen to fall never changes what `take` returns."""

    def __init__(self, shards: Shards, piece: Piece, position: Sequence[int] | None = None) -> None:
        self._shards, self._piece = shards, piece
        self._scanner: Scanner | None = None
        self._reading: Prefetch[Scanner] | None = None
        self.position = tuple(position) if position else None
        """The number and offset of the next record."""
        self.ended = False

    def read_ahead(self, count: int, max_bytes: int, is_lazy: bool, executor: Executor) -> None:
        """Have the executor open the shard, and read and inflate for the next `take`."""

        def read() -> Scanner:
            scanner = self._scanner or self._open()
            wanted = count * self._piece.sharers
            if self._piece.stop is not None:
                wanted = min(wanted, self._piece.stop - scanner.number)
            can_defer = self._shards.can_defer(self._piece.shard)
            if not (can_defer and (is_lazy or scanner.seems_cached)):
                scanner.read_ahead(wanted, max_bytes)
            elif scanner.source.location.is_remote:
                scanner.read_headers_ahead(wanted, max_bytes * self._piece.sharers)
            return scanner

        self._reading = self._reading or Prefetch(read, executor)

    def take(self, count: int, max_bytes: int, is_lazy: bool) -> list[Records]:
        """Return `count` records: fewer if they reach `max_bytes`, or if the piece ends.

        `is_lazy` says that their bytes are better left until they are used, where that is possible.
        """
        if self._reading is not None:
            self._scanner, self._reading = self._reading.result(), None
        scanner = self._scanner = self._scanner or self._open()
        _, _, stop, sharers, turn = self._piece
        parts = []
        while count > 0 and max_bytes > 0 and not self.ended:
            # Up to and including this reader's last wanted record.
            wanted = (turn - scanner.number) % sharers + (count - 1) * sharers + 1
            if stop is not None:
                wanted = min(wanted, stop - scanner.number)
            try:
                records = self._next(scanner, wanted, max_bytes, is_lazy) if wanted > 0 else None
            except CorruptRecordError as error:
                self._pass_over(scanner, error)
                continue
            if records is None:
                self._end(scanner)
                continue
            if sharers > 1:
                records = records[(turn - int(records.numbers[0])) % sharers :: sharers]
                if records.buffers:  # So as not to hold the other workers' records in memory.
                    records = records.compacted()
            if self._shards.skip_damage and self._shards.verify:
                good, damaged = records.sift()
                for i in damaged:
                    warn_of("Skipped", records.damage(i))
                records = good
            if len(records):
                parts.append(records)
                count, max_bytes = count - len(records), max_bytes - records.nbytes
        if not self.ended and stop is not None and scanner.number >= stop:
            self._end(scanner)
        self.position = scanner.number, scanner.offset
        return parts

    def _next(self, scanner: Scanner, count: int, max_bytes: int, is_lazy: bool) -> Records | None:
        shards = self._shards
        may_defer = (is_lazy or scanner.seems_cached) and shards.can_defer(self._piece.shard)
        if may_defer and (records := scanner.take_unread(count, max_bytes, is_lazy)):
            return Records.unread(records.table, shards.names, shards.source, Check.NOTHING)
        return scanner.take(count, max_bytes)

    def _open(self) -> Scanner:
        shards, (shard, start) = self._shards, self._piece[:2]
        shards.usage.mark()
        number, offset = self.position or (0, 0)
        source, limit = shards.selection.shards[shard], shards.max_record_bytes
        if shards.count(shard) is None:
            try:
                raise_if_truncated(source)
            except CorruptRecordError as error:
                self._warn_or_raise(error)
        elif self.position is None and start and (known := self._offsets(start, 1)) is not None:
            number, offset = start, int(known[0])
        scanner = Scanner(source, limit, number, offset, names=shards.names, file=shard)
        for _ in scanner.walk(scanner.skip, shards.skip_damage, stop=start):
            pass
        return scanner

    def _offsets(self, first: int, count: int) -> Array | None:
        """Return entries of the shard's index, if it has one and the cache still holds it."""
        if self._shards.indexes:
            with suppress(OSError, CorruptRecordError):
                return self._shards.indexes[self._piece.shard].offsets(first, count)
        return None

    def _warn_or_raise(self, error: CorruptRecordError) -> None:
        if not self._shards.skip_damage:
            raise error
        warn_of("Skipped", error)

    def _pass_over(self, scanner: Scanner, error: CorruptRecordError) -> None:
        if not self._shards.skip_damage:
            raise error
        is_own = scanner.number % self._piece.sharers == self._piece.turn
        scanner.recover(error)
        # An index from before the damage knows how many records it covered. Going by that keeps
        # this reader from running into the next one's records.
        if self._piece.stop is not None and (known := self._offsets(0, sys.maxsize)) is not None:
            scanner.number = max(scanner.number, int(known[:-1].searchsorted(scanner.offset)))
        if is_own:
            warn_of("Skipped", error)

    def _end(self, scanner: Scanner) -> None:
        """Finish, checking the count that the plan relied on against the file."""
        self.ended = True
        shard, stop = self._piece.shard, self._piece.stop
        count = self._shards.count(shard)
        if count is None or stop is None:
            return
        if scanner.number < stop:
            self._warn_or_raise(self._count_error(scanner, scanner.number, count))
        elif stop < count:
            known = self._offsets(stop, 1)
            if known is not None and scanner.number == stop and scanner.offset != known[0]:
                self._warn_or_raise(self._count_error(scanner, "another number of", count))
        else:
            try:
                has_more = len(scanner.skip(1)) > 0
            except CorruptRecordError as error:
                self._pass_over(scanner, error)
                return
            if has_more:
                raise self._count_error(scanner, f"more than {count}", count)

    def _count_error(self, scanner: Scanner, found: int | str, count: int) -> CorruptRecordError:
        if self._shards.selection.counts is not None:
            return self._shards.selection.count_error(self._piece.shard, found)
        return CorruptRecordError(
            f"{place(scanner.source.name, scanner.number, scanner.offset)}: the file has {found} "
            f"records, but its index says {count}. Restore the file, or run build_index again."
        )
