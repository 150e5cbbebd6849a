"""Which records each rank and worker reads: pure functions of counts, with no I/O."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ..codec.interface import Array
from ..records.cursor import Piece
from ..storage.discovery.patterns import Selection, Span
from . import order
from .shuffle_buffer import BLOCK_BYTES, BLOCK_RECORDS, Route
from .state import Pass

Balance: TypeAlias = Literal["pad", "drop", "none"]
Known: TypeAlias = Sequence[tuple[int, int, int]]
"""Spans whose ends are known."""


class Share(NamedTuple):
    """One rank's part in a pass."""

    rank: int
    world_size: int
    batch_size: int
    balance: Balance
    drop_last: bool

    @property
    def stride(self) -> int:
        """The samples of all ranks in one step."""
        return self.batch_size * self.world_size

    @property
    def must_keep_step(self) -> bool:
        return self.world_size > 1 and self.balance != "none"

    @property
    def is_uneven(self) -> bool:
        return self.world_size > 1 and self.balance == "none"

    def shifted(self, this: Pass) -> "Share":
        return self._replace(rank=(self.rank + this.rank_shift) % self.world_size)

    def of(self, total: int) -> tuple[int, int]:
        """Return where this rank's records start among `total`, and how many it reads.

        It may read one past its own, which repeats a record, or stop short, which drops some.
        """
        rank, ranks, batch, balance, drop_last = self
        start = rank * total // ranks
        own = (rank + 1) * total // ranks - start
        fewest, most = total // ranks, -(-total // ranks)
        if drop_last:
            return start, (own if balance == "none" else fewest) // batch * batch
        if balance == "pad":  # Enough to begin the last step of the rank that has most.
            return start, max(own, (most - 1) // batch * batch + 1)
        if balance == "drop":  # No more than fits the steps of the rank that has fewest.
            return start, min(own, -(-fewest // batch) * batch)
        return start, own

    def in_turn(self, count: int) -> range:
        """Return this rank's places among one step's items, if the ranks take one each in turn.

        As with `of`, it may get one past their end, which repeats an item.
        """
        own = range(self.rank, count, self.world_size)
        fewest = len(own) if self.balance == "none" else count // self.world_size
        if (self.drop_last and fewest < self.batch_size) or (self.balance == "drop" and not fewest):
            return range(0)
        return own if own or self.balance == "none" else range(self.rank, self.rank + 1)

    def steps(self, total: int) -> int:
        return -(-self.of(total)[1] // self.batch_size)

    def positions(self, first: int, total: int, steps_at_once: int) -> Iterator[Array]:
        """Yield this rank's positions in a map-style pass from `first` on, as `[steps, batch]`.

        The ranks together take consecutive positions at each step, so a step's samples depend only
        on `batch_size * world_size`.
        """
        stride = self.stride
        whole, rest = divmod(total - first, stride)
        own = first + self.rank * self.batch_size + np.arange(self.batch_size)
        for step in range(0, whole, steps_at_once):
            yield own + stride * np.arange(step, min(step + steps_at_once, whole))[:, None]
        start, count = self.of(rest)
        if count:
            yield (total - rest + np.arange(start, start + count) % rest)[None]


def by_records(spans: Known, share: Share, worker: int, workers: int, rotation: int) -> list[Piece]:
    """Split spans of known length, so that a rank has one short batch at most.

    Each reader gets one stretch of the spans, laid in a circle that starts at `rotation`.
    """
    total = sum(stop - start for _, start, stop in spans)
    start, count = share.of(total)
    steps = share.steps(total)
    # A DataLoader asks its workers in turn, so this puts the short batch last.
    counts = [len(range(other, steps, workers)) * share.batch_size for other in range(workers)]
    counts[(steps - 1) % workers] -= steps * share.batch_size - count
    if not counts[worker]:
        return []
    return _stretch(spans, (rotation + start + sum(counts[:worker])) % total, counts[worker])


def left_over(spans: Known, share: Share, worker: int, rotation: int) -> list[Piece]:
    """Return the rank's own records that `drop_last` leaves out. They are its first worker's."""
    total = sum(stop - start for _, start, stop in spans)
    start, count = share.of(total)
    _, own = share._replace(balance="none", drop_last=False).of(total)
    if worker or not share.drop_last or not count or own <= count:
        return []
    return _stretch(spans, (rotation + start + count) % total, own - count)


def _stretch(spans: Known, low: int, count: int) -> list[Piece]:
    """Return `count` records from position `low` on, going round to the first span if need be."""
    high, pieces = low + count, []
    for shard, first, stop in (*spans, *spans):
        if max(low, 0) < min(high, stop - first):
            pieces.append(Piece(shard, first + max(low, 0), min(first + high, stop)))
        low, high = low - (stop - first), high - (stop - first)
    return pieces


def by_files(spans: Sequence[Span], worker: int, workers: int) -> list[Piece]:
    """Split spans of unknown length. Workers that have to share one take its records in turn."""
    if len(spans) >= workers or not spans:
        return [Piece(*span) for span in spans[worker::workers]]
    turn, number = divmod(worker, len(spans))
    shard, start, stop = spans[number]
    return [Piece(shard, start, stop, len(range(number, workers, len(spans))), turn)]


def check_balance(balance: str) -> None:
    if balance not in ("pad", "drop", "none"):
        raise ValueError(f'balance must be "pad", "drop" or "none", not {balance!r}.')


class StreamOptions(NamedTuple):
    """The arguments of `TFRecordStream` that decide its order, and so belong in a saved state."""

    shuffle: bool
    seed: int
    buffer_size: int
    buffer_bytes: int
    interleave: int
    on_error: str

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"


def route(
    options: StreamOptions,
    selection: Selection,
    counts: list[int] | None,
    share: Share,
    this: Pass,
    batch_size: int | None,
) -> Route:
    """Return one worker's route. Records are split by the shards' `counts`, or files if None."""
    spans: list[Any] = selection.closed_spans(counts) if counts else selection.spans
    rotation = order.hash64("shards", options.seed, this.epoch) if options.shuffle else 0
    if options.shuffle:
        spans = [spans[i] for i in order.shuffled(len(spans), rotation)]
    if counts is None:
        pieces, spares = by_files(spans, this.worker, this.workers), []
    else:
        pieces = by_records(spans, share, this.worker, this.workers, rotation)
        spares = left_over(spans, share, this.worker, rotation) if options.skips else []
    repeats = options.skips and share.must_keep_step
    quota = sum((piece.stop or 0) - piece.start for piece in pieces) if repeats or spares else None
    interleave = max(1, min(options.interleave, len(pieces)))
    if options.shuffle:
        seed = order.hash64(
            "records", options.seed, this.epoch, this.repeat, this.worker, this.workers, share.rank
        )
        pieces = [pieces[i] for i in order.shuffled(len(pieces), seed)]
        # At its peak, memory holds the window being drained, the one before, and the next.
        records, size = options.buffer_size, -(-options.buffer_bytes // 3)
    else:
        seed = None
        records = -(-(batch_size or BLOCK_RECORDS) // interleave) * interleave
        size = sys.maxsize if batch_size else BLOCK_BYTES * interleave
    if repeats:  # Its own records again or, if none is sound, anyone's.
        spares = pieces + [Piece(*span) for span in selection.spans]
    return Route(pieces, interleave, records, size, seed, quota, spares, repeats)
