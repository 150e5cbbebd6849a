"""One reader's pass over its pieces, a window of records at a time.

A window is read from several shards in turn, put in order, and handed out. What it holds depends
only on where the cursors stood when it began. So a place in the pass is those positions and a
count: a few numbers, however large the shuffle buffer.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..errors import CorruptRecordError
from ..records.cursor import Cursor, Piece, Shards
from ..records.records import Records
from ..storage.progress import Progress
from ..storage.threads import Executor, RequestExecutor
from . import order

BLOCK_RECORDS, BLOCK_BYTES = 1024, 1 << 21
"""The most single samples, and bytes of their records, that are decoded together as a block."""

_OPEN_AHEAD_BYTES = 1 << 24  # For the first reads of pieces whose turn has not come.


class Mark(NamedTuple):
    """Where a window begins."""

    window: int = 0
    records_read: int = 0
    pieces_opened: int = 0
    cursors: tuple[Any, ...] = ()
    """The number of each open piece, and its cursor's position."""


class Route(NamedTuple):
    """All that decides one reader's order."""

    pieces: list[Piece]
    interleave: int
    window_records: int
    window_bytes: int
    shuffle_seed: int | None
    quota: int | None
    """If given, records lost to damage are made up for from `spares`, up to this many in all."""
    spares: list[Piece]
    repeats: bool
    """Whether spares are read again and again, since the quota must be met."""


@dataclass
class Positions(Sequence[tuple[Mark, int]]):
    """The positions at which some counts of a window's records have been handed out, lazily.

    A position is a mark and a count of records from there on, which may be more than a window's.
    """

    start: Mark
    end: Mark
    size: int
    handed_out: Sequence[int]

    def __len__(self) -> int:
        return len(self.handed_out)

    def __getitem__(self, row: Any) -> Any:
        count: Any = self.handed_out[row]
        if type(row) is slice:
            return replace(self, handed_out=count)
        return (self.start, count) if count < self.size else (self.end, 0)


class ShuffleBuffer:
    """Gives a pass's records in their order, from a position on, and copies none of them.

    It fills windows from the cursors in turn. The executor reads ahead for the coming turns.
    """

    def __init__(self, shards: Shards, route: Route, position: Any, executor: Executor) -> None:
        mark, handed_out = position or (Mark(), 0)
        start = Mark(*mark)
        self._handed_out: int = handed_out
        self._shards, self._route = shards, route
        self._is_remote = any(shard.location.is_remote for shard in shards.selection.shards)
        self._executor = RequestExecutor(executor.stopped) if self._is_remote else executor
        self._pieces = route.pieces + route.spares
        self._opened = start.pieces_opened
        self._cursors = deque((n, Cursor(shards, self._pieces[n], at)) for n, at in start.cursors)
        self._coming: dict[int, Cursor] = {}
        # The most records and bytes that a cursor gives in one turn.
        self._turn = [-(-n // route.interleave) for n in (route.window_records, route.window_bytes)]
        self._read = start.records_read
        self._begin(start.window)

    def blocks(self, size: int, is_batch: bool) -> Iterator[tuple[Records, Positions, range]]:
        """Yield each block's window, the position after each of its records, and the block's rows.

        A block has up to `size` records and, unless it `is_batch`, about `BLOCK_BYTES` at most.
        """
        first, is_shuffled = self._handed_out, self._route.shuffle_seed is not None
        if is_shuffled and self._is_remote:
            self._fill_first_remote()
        # Of a window that was partly handed out, only the rest is read again.
        while window := self._next_window(is_lazy=first > 0):
            records, positions = window
            count = len(records)
            while first < count:
                stop = min(first + size, count)
                if not is_batch:
                    ends = records.sizes[first:stop].cumsum()
                    stop = min(stop, first + int(ends.searchsorted(BLOCK_BYTES)) + 1)
                yield records, positions, range(first, stop)
                # The next window fills as this one drains, so that the loop never waits for it all.
                if is_shuffled and stop < count:
                    self._fill(stop / count, is_lazy=False)
                first = stop
            first -= count

    def _begin(self, window: int) -> None:
        cursors = tuple((piece, cursor.position) for piece, cursor in self._cursors)
        self._start = Mark(window, self._read, self._opened, cursors)
        self._turns: list[list[Records]] = []
        self._count = self._bytes = 0

    def _fill(self, fraction: float, is_lazy: bool) -> None:
        """Read on until the coming window is this full. `is_lazy` leaves its bytes for the jobs."""
        route = self._route
        most, most_bytes = route.window_records, route.window_bytes
        while self._count < fraction * most and self._bytes < fraction * most_bytes:
            wanted = sys.maxsize if route.quota is None else route.quota - self._read
            if not wanted or not self._open_cursors():
                return
            piece, cursor = self._cursors.popleft()
            self._read_ahead(self._executor.width - 1, is_lazy)
            count = min(self._turn[0], most - self._count, wanted)
            parts = cursor.take(count, min(self._turn[1], most_bytes - self._bytes), is_lazy)
            if not cursor.ended:
                self._cursors.append((piece, cursor))
            # A local read is best parsed by the core that made it.
            if self._is_remote:
                self._read_ahead(self._executor.width, is_lazy)
            self._turns.append(parts)
            for part in parts:
                self._count += len(part)
                self._read += len(part)
                self._bytes += part.nbytes

    def _read_ahead(self, width: int, is_lazy: bool) -> None:
        if width < 1:
            return
        cursors = [cursor for _, cursor in islice(self._cursors, width)]
        room = _OPEN_AHEAD_BYTES
        for piece in range(self._opened, len(self._route.pieces))[: width - len(cursors)]:
            source = self._shards.selection.shards[self._pieces[piece].shard]
            if (room := room - min(source.size, source.read_size)) < 0:
                break
            if piece not in self._coming:
                self._coming[piece] = Cursor(self._shards, self._pieces[piece])
            cursors.append(self._coming[piece])
        for cursor in cursors:
            cursor.read_ahead(self._turn[0], self._turn[1], is_lazy, self._executor)

    def _open_cursors(self) -> bool:
        route, own = self._route, len(self._route.pieces)
        while len(self._cursors) < route.interleave and self._opened < len(self._pieces):
            # Spares that are not repeats begin a window of their own, so the others never change.
            if self._opened >= own and (self._cursors or (self._count and not route.repeats)):
                break
            cursor = self._coming.pop(self._opened, None)
            cursor = cursor or Cursor(self._shards, self._pieces[self._opened])
            self._cursors.append((self._opened, cursor))
            self._opened += 1
        if self._cursors or not route.repeats:
            return bool(self._cursors)
        if not self._read:
            raise CorruptRecordError("Every record is damaged, so this rank cannot keep in step.")
        self._opened = own
        return self._open_cursors()

    def _fill_first_remote(self) -> None:
        """Fill the first window from remote shards, with a progress bar: it can take a minute.

        Its order depends only on its records' sizes, so large ones are taken by their headers.
        """
        route = self._route
        with Progress("Filling the shuffle buffer", route.window_bytes) as bar:
            for percent in range(1, 101):
                self._fill(percent / 100, is_lazy=True)
                expected = self._bytes * route.window_records // max(self._count, 1)
                bar.total = total = min(route.window_bytes, expected)
                bar.update(min(self._bytes, total) - bar.n)

    def _next_window(self, is_lazy: bool) -> tuple[Records, Positions] | None:
        """Return the next window's records in their order, and the position after each."""
        self._fill(1, is_lazy)
        parts = [part for turn in self._turns for part in turn]
        if not parts:
            return None
        records, start = self._in_order(Records.join(parts)), self._start
        self._begin(start.window + 1)
        return records, Positions(start, self._start, len(records), range(1, len(records) + 1))

    def _in_order(self, records: Records) -> Records:
        if (seed := self._route.shuffle_seed) is not None:
            return records[order.shuffled(self._count, order.hash64(seed, self._start.window))]
        if self._route.interleave == 1:
            return records
        # The first of each shard's turn, then the second, ...
        places = [np.arange(sum(map(len, turn))) for turn in self._turns]
        return records[np.concatenate(places).argsort(kind="stable")]
