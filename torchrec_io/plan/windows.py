"""One reader's pass over its pieces, a window of records at a time.

A window is read from several shards in turn, put in order, and handed out. What it holds depends
only on where the cursors stood when it began. So a place in the pass is those positions and a
count: a few numbers, however large the shuffle buffer.
"""

import sys
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..codec.interface import Array
from ..errors import CorruptRecordError
from ..records.batch import Records, Scattered, join
from ..records.cursor import Cursor, Piece, Shards
from . import order

Mark: TypeAlias = tuple[Any, ...]
"""Where a window begins: its number, records read, pieces opened, and each open cursor."""
Position: TypeAlias = tuple[Mark, int]
"""A window, and how many of its records have been handed out."""

START: Position = ((0, 0, 0, ()), 0)
_LARGE_RECORD = 1 << 14


class Plan(NamedTuple):
    pieces: list[Piece]
    interleave: int
    window_records: int
    window_bytes: int
    shuffle_key: int | None
    quota: int | None = None
    """If given, records lost to damage are made up for, so that exactly this many are read."""


class Window(NamedTuple):
    records: Records
    start: Mark
    end: Mark

    def position(self, handed_out: int) -> Position:
        return (self.start, handed_out) if handed_out < len(self.records) else (self.end, 0)


class _Filler:
    def __init__(self, shards: Shards, plan: Plan, position: Position) -> None:
        self._shards, self._plan = shards, plan
        # Of a window that was partly handed out, only the rest is read again.
        mark, self._consumed = position
        self._pieces = list(plan.pieces)
        if plan.quota is not None:  # Its own records again or, if none is sound, anyone's.
            self._pieces += plan.pieces + [Piece(*span) for span in shards.selection.spans]
        self._number, self._read, self._opened, cursors = mark
        self._cursors = deque(
            (piece, Cursor(shards, self._pieces[piece], at and tuple(at))) for piece, at in cursors
        )
        self._begin()

    def _mark(self) -> Mark:
        cursors = tuple((piece, cursor.position) for piece, cursor in self._cursors)
        return self._number, self._read, self._opened, cursors

    def _begin(self) -> None:
        self._start = self._mark()
        self._turns: list[list[Records]] = []
        self._count = self._bytes = 0

    def fill(self, fraction: float = 1) -> None:
        """Read on until the coming window is this full."""
        _, interleave, most, most_bytes, _, quota = self._plan
        while self._count < fraction * most and self._bytes < fraction * most_bytes:
            wanted = sys.maxsize if quota is None else quota - self._read
            if not wanted or not self._open_cursors():
                return
            piece, cursor = self._cursors.popleft()
            parts = cursor.take(
                min(-(-most // interleave), most - self._count, wanted),
                min(-(-most_bytes // interleave), most_bytes - self._bytes),
                hollow=self._consumed > 0,
            )
            if not cursor.ended:
                self._cursors.append((piece, cursor))
            self._turns.append(parts)
            for part in parts:
                self._count += len(part)
                self._read += len(part)
                self._bytes += part.nbytes

    def _open_cursors(self) -> bool:
        own = len(self._plan.pieces)
        while len(self._cursors) < self._plan.interleave and self._opened < len(self._pieces):
            if self._opened >= own and self._cursors:
                break
            self._cursors.append((self._opened, Cursor(self._shards, self._pieces[self._opened])))
            self._opened += 1
        if self._cursors or self._plan.quota is None:
            return bool(self._cursors)
        if not self._read:
            raise CorruptRecordError("Every record is damaged, so this rank cannot keep in step.")
        self._opened = own
        return self._open_cursors()

    def next(self) -> Window | None:
        self.fill()
        parts = [part for turn in self._turns for part in turn]
        if not parts:
            return None
        records = self._in_order(parts)
        if self._consumed:
            self._shards.fill_hollow(records[self._consumed :])
        start, self._consumed = self._start, 0
        self._number += 1
        self._begin()
        return Window(records, start, self._start)

    def _in_order(self, parts: list[Records]) -> Records:
        ranking: Array | None = None
        if self._plan.shuffle_key is not None:
            ranking = order.shuffled(self._count, order.key(self._plan.shuffle_key, self._number))
        elif self._plan.interleave > 1:  # The first of each shard's turn, then the second, ...
            places = [np.arange(sum(map(len, turn))) for turn in self._turns]
            ranking = np.concatenate(places).argsort(kind="stable")
        if (
            ranking is not None
            and self._bytes >= _LARGE_RECORD * self._count
            and not self._consumed
        ):
            return Scattered(parts, ranking)
        records = parts[0] if len(parts) == 1 else join(parts)
        return records if ranking is None else records[ranking]


class Windows:
    """Hands out a pass's records, from a position on."""

    def __init__(self, shards: Shards, plan: Plan, position: Position) -> None:
        self._filler = _Filler(shards, plan, position)
        self._reads_ahead = plan.shuffle_key is not None
        self._window: Window | None = None
        self._handed_out = position[1]

    def take(self, count: int, max_bytes: int | None = None) -> tuple[Window, int, int] | None:
        """Return a window and the next stretch of it: `count` records, or up to its end."""
        if self._window is not None and self._handed_out == len(self._window.records):
            self._window, self._handed_out = None, 0
        if self._window is None:
            self._window = self._filler.next()
            if self._window is None:
                return None
        elif self._reads_ahead:
            # The next window fills as this one drains, so that the loop never waits for it all.
            self._filler.fill(self._handed_out / len(self._window.records))
        records, first = self._window.records, self._handed_out
        count = min(count, len(records) - first)
        if max_bytes is not None:
            sizes = records.ends[first : first + count] - records.starts[first : first + count]
            count = min(count, int(sizes.cumsum().searchsorted(max_bytes)) + 1)
        self._handed_out += count
        return self._window, first, first + count

    def batches(self, size: int, drop_last: bool) -> Iterator[tuple[Records, Position]]:
        while True:
            parts, room, position = [], size, START
            while room and (taken := self.take(room)):
                window, first, stop = taken
                parts.append(window.records[first:stop])
                room, position = room - (stop - first), window.position(stop)
                if room:  # Let go of this window before the next is built.
                    parts[-1] = join(parts[-1:])
                del window, taken
            if not parts or (room and drop_last):
                return
            yield parts[0] if len(parts) == 1 else join(parts), position
