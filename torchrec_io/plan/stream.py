"""From a stream's options to what each of its workers reads. Nothing here does any I/O."""

import sys
from dataclasses import dataclass
from typing import Any

from ..records.cursor import Piece
from ..storage.discovery.patterns import Selection
from . import order, sharding
from .sharding import Balance, Share
from .shuffle_buffer import BLOCK_BYTES, BLOCK_RECORDS, Route
from .state import Pass


@dataclass(frozen=True)
class StreamOptions:
    """The arguments of `TFRecordStream` that decide what is read, and in which order."""

    batch_size: int | None
    drop_last: bool
    balance: Balance
    shuffle: bool
    seed: int
    buffer_size: int
    buffer_bytes: int
    interleave: int
    on_error: str
    verify: bool
    max_record_bytes: int

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"


def route(
    options: StreamOptions, selection: Selection, counts: list[int] | None, share: Share, this: Pass
) -> Route:
    """Return one worker's route. Records are split by the shards' `counts`, or files if None."""
    pieces, spares = _pieces(options, selection, counts, share, this)
    repeats = options.skips and share.must_keep_step
    quota = None
    if repeats or (options.skips and spares):
        quota = sum((piece.stop or 0) - piece.start for piece in pieces)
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
        records = -(-(options.batch_size or BLOCK_RECORDS) // interleave) * interleave
        size = sys.maxsize if options.batch_size else BLOCK_BYTES * interleave
    if repeats:  # Its own records again or, if none is sound, anyone's.
        spares = pieces + [Piece(*span) for span in selection.spans]
    spares = [] if quota is None else spares
    return Route(pieces, interleave, records, size, seed, quota, spares, repeats)


def _pieces(
    options: StreamOptions, selection: Selection, counts: list[int] | None, share: Share, this: Pass
) -> tuple[list[Piece], list[Piece]]:
    """Return a worker's pieces, and those that `drop_last` has taken from it."""
    spans: list[Any] = selection.closed_spans(counts) if counts else selection.spans
    seed = order.hash64("shards", options.seed, this.epoch) if options.shuffle else 0
    if options.shuffle:
        spans = [spans[i] for i in order.shuffled(len(spans), seed)]
    if counts is None:
        return sharding.by_files(spans, this.worker, this.workers), []
    pieces = sharding.by_records(spans, share, this.worker, this.workers, rotation=seed)
    return pieces, sharding.left_over(spans, share, this.worker, rotation=seed)
