"""Which pieces of which records make each packed row. Pure functions of the records' lengths."""

from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..codec.interface import Array
from ..features.values import offsets_of
from ..records.spans import ramp

_AT_ONCE = 1 << 20


class Pieces(NamedTuple):
    """Piece i is `counts[i]` tokens, from `starts[i]` on, of a record. A row's are in order."""

    owners: Array
    """Which of the rows that were asked for it is in."""
    records: Array
    starts: Array
    counts: Array
    lengths: Array
    """The length of its whole record."""


class Joined:
    """The records end to end, cut into rows of `size`."""

    def __init__(self, lengths: Array, size: int) -> None:
        self._size, self._bounds = size, offsets_of(lengths)
        self.rows = -(-int(self._bounds[-1]) // size)

    def pieces(self, rows: Array) -> Pieces:
        bounds, lows = self._bounds, rows * self._size
        highs = np.minimum(lows + self._size, bounds[-1])
        firsts = bounds.searchsorted(lows, "right") - 1
        owners, records = ramp(bounds.searchsorted(highs) - firsts, firsts)
        begins, ends = bounds[records], bounds[records + 1]
        starts = np.maximum(begins, lows[owners])
        counts = np.minimum(ends, highs[owners]) - starts
        found = np.array([owners, records, starts - begins, counts, ends - begins])
        return Pieces(*found[:, counts > 0])


class _Group(NamedTuple):
    """Rows that hold pieces of the same sizes. They are numbered from `first` on."""

    first: int
    rows: int
    slots: tuple[tuple[int, int], ...]
    """For each size, `(base, each)`: row r has `each` pieces, from `base + r * each` by size on."""


class BestFit:
    """The whole rows of records that are longer than `size`, and then rows filled with the rests.

    Longest first, each rest goes into the fullest row that has room for it. Rests of one size are
    placed together, so the work grows with the number of sizes and not with that of records.
    """

    def __init__(self, lengths: Array, size: int) -> None:
        self._size, self._lengths, self._bits = size, lengths, len(lengths).bit_length()
        self._long = np.flatnonzero(lengths >= size)
        self._whole_bounds = offsets_of(lengths[self._long] // size)
        # Each record's number, with its rest in the bits above. This sorts in place.
        self._by_size = np.arange(len(lengths))
        for at in range(0, len(lengths), _AT_ONCE):
            rests = lengths[at : at + _AT_ONCE].astype(np.int64) % size
            self._by_size[at : at + _AT_ONCE] |= rests << self._bits
        self._by_size.sort()
        groups = self._fill()
        firsts, counts = np.array([group[:2] for group in groups], np.int64).reshape(-1, 2).T
        self._group_ends = self._whole_bounds[-1] + np.cumsum(counts)
        self._shifts = firsts + counts - self._group_ends  # From a row to its number in its group.
        self._slot_bounds = offsets_of([len(group.slots) for group in groups])
        slots = [slot for group in groups for slot in group.slots]
        self._slots = np.array(slots, np.int64).reshape(-1, 2)
        self.rows = int(self._whole_bounds[-1] + counts.sum())

    def _fill(self) -> list[_Group]:
        by_room: defaultdict[int, list[_Group]] = defaultdict(list)
        rooms: list[int] = []  # Those of `by_room`, once for each group, ascending.

        def put(room: int, group: _Group) -> None:
            by_room[room].append(group)
            insort(rooms, room)

        end = len(self._by_size)
        while end and (piece := int(self._by_size[end - 1]) >> self._bits):
            left = end - int(self._by_size.searchsorted(piece << self._bits))
            room, group = self._size, _Group(0, left, ())
            if (best := bisect_left(rooms, piece)) < len(rooms):
                group = by_room[room := rooms.pop(best)].pop()
            # A row that has taken one piece is then the fullest, and so takes all that fit.
            each = min(room // piece, left)
            rows = min(group.rows, left // each)
            end -= rows * each
            if group.slots and rows < group.rows:
                put(room, _Group(group.first + rows, group.rows - rows, group.slots))
            slots = *group.slots, (end - group.first * each, each)
            put(room - each * piece, _Group(group.first, rows, slots))
        return [group for room in sorted(by_room) for group in by_room[room]]

    def pieces(self, rows: Array) -> Pieces:
        is_whole = rows < self._whole_bounds[-1]
        own = rows[is_whole]
        nth = self._whole_bounds.searchsorted(own, "right") - 1
        starts, counts = (own - self._whole_bounds[nth]) * self._size, np.full_like(own, self._size)
        whole = [np.flatnonzero(is_whole), self._long[nth], starts, counts]

        own = rows[~is_whole]
        groups = self._group_ends.searchsorted(own, "right")
        first_slots = self._slot_bounds[groups]
        of_slot, slots = ramp(self._slot_bounds[groups + 1] - first_slots, first_slots)
        bases, each = self._slots[slots].T
        of_piece, places = ramp(each, bases + (own + self._shifts[groups])[of_slot] * each)
        counts, records = np.divmod(self._by_size[places], 1 << self._bits)
        owners = np.flatnonzero(~is_whole)[of_slot[of_piece]]
        rests = [owners, records, self._lengths[records] - counts, counts]

        found = np.concatenate([whole, rests], axis=1)
        owners, records, starts, counts = found[:, found[0].argsort(kind="stable")]
        return Pieces(owners, records, starts, counts, self._lengths[records])
