"""From a stream's settings to what each of its readers reads."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..records.cursor import Piece, Shards
from ..records.index.find import Indexer
from ..records.index.format import Index
from ..records.records import Records
from ..records.source import ShardFiles
from ..storage.discovery.patterns import Selection
from ..storage.threads import FOR_REQUESTS, NO_HELPERS, Helpers
from . import order, sharding
from .sharding import Balance, Share
from .shuffle_buffer import BLOCK_BYTES, BLOCK_RECORDS, Route, ShuffleBuffer
from .state import Pass

_STAND_INS, _STAND_IN_BYTES = 256, 1 << 24


@dataclass
class Router:
    """Gives each reader its route through the shards. The fields are `TFRecordStream`'s."""

    selection: Selection
    indexer: Indexer
    indexes: list[Index] | None
    ranks: Callable[[], tuple[int, int]]
    batch_size: int | None
    drop_last: bool
    balance: Balance
    shuffle: bool
    seed: int
    buffer_size: int
    buffer_bytes: int
    interleave: int
    skips: bool
    verify: bool
    max_record_bytes: int
    is_filtered: bool

    def __post_init__(self) -> None:
        self._counts(1)  # Several ranks count the records now, and not in each worker.

    def batched(self, batch_size: int | None, drop_last: bool) -> "Router":
        if (batch_size, drop_last) == (self.batch_size, self.drop_last):
            return self
        return replace(self, batch_size=batch_size, drop_last=drop_last, indexes=None)

    @property
    def share(self) -> Share:
        drop_last = self.drop_last and not self.is_filtered  # Counts do not tell where batches end.
        return Share(*self.ranks(), self.batch_size or 1, self.balance, drop_last)

    def steps(self) -> int:
        """Return the number of samples or batches that this rank gets. Never starts a scan."""
        if self.is_filtered:
            raise TypeError("A stream with a filter has no length.")
        counts = self._known_counts()
        if counts is None:
            raise TypeError(
                "This stream's length is not known without reading it. Run build_index on its "
                "files first."
            )
        return self.share.steps(sum(b - a for _, a, b in self.selection.bounded(counts)))

    def _known_counts(self) -> list[int] | None:
        if self.selection.counts is not None:
            return self.selection.counts
        # Counts change how one rank's workers split batches, which the cache must never decide.
        cached = self.batch_size is None or self.share.world_size > 1
        self.indexes = self.indexes or self.indexer.find(cached=cached)
        return [index.header.records for index in self.indexes] if self.indexes else None

    def _counts(self, workers: int) -> list[int] | None:
        """Return the shards' counts if records are to be split by them, and None to split files."""
        if self.share.world_size == 1:
            return self._known_counts() if self.batch_size and workers > 1 else None
        if self.selection.counts is None:
            self.indexes = self.indexes or self.indexer.ensure()
        return self._known_counts()

    def layout(self, workers: int) -> dict[str, Any]:
        shards, spans, _ = self.selection
        files = [(shard.location.basename, shard.size) for shard in shards]
        return {
            "data": f"{order.hash64(files, list(map(tuple, spans))):016x}",
            **self.share._asdict(),
            "batch_size": self.batch_size,
            "workers": workers,
            "indexed": self._counts(workers) is not None,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "buffer_size": self.buffer_size,
            "buffer_bytes": self.buffer_bytes,
            "interleave": self.interleave,
            "on_error": "skip" if self.skips else "raise",
            **({"filter": True} if self.is_filtered else {}),
        }

    def windows(self, this: Pass, position: Any, helpers: Helpers) -> ShuffleBuffer:
        return self._follow(self._route(this), position, helpers)

    def stand_ins(self, this: Pass) -> Records:
        """Return the first of a reader's records, to repeat in place of ones that are bad."""
        pieces = self._route(this).spares
        route = Route(
            pieces,
            interleave=1,
            window_records=_STAND_INS,
            window_bytes=_STAND_IN_BYTES,
            shuffle_seed=None,
            quota=None,
            spares=[],
            repeats=False,
        )
        windows = self._follow(route, None, NO_HELPERS)
        while windows.advance(1) and windows.position.handed_out:  # To the end of one window.
            pass
        return windows.cut()

    def _follow(self, route: Route, position: Any, helpers: Helpers) -> ShuffleBuffer:
        sources = self.selection.shards
        names = [source.name for source in sources]
        limit, reader = self.max_record_bytes, ShardFiles(sources, {}, "never")
        shards = Shards(self.selection, names, self.indexes, limit, self.skips, self.verify, reader)
        is_remote = any(source.location.is_remote for source in sources)
        return ShuffleBuffer(shards, route, position, FOR_REQUESTS if is_remote else helpers)

    def _pieces(self, this: Pass) -> tuple[list[Piece], list[Piece]]:
        """Return a reader's pieces, and those that `drop_last` has taken from it."""
        counts = self._counts(this.workers)
        spans: list[Any] = self.selection.bounded(counts) if counts else self.selection.spans
        key = order.hash64("shards", self.seed, this.epoch) if self.shuffle else 0
        if self.shuffle:
            spans = [spans[i] for i in order.shuffled(len(spans), key)]
        if counts is None:
            return sharding.by_files(spans, this.worker, this.workers), []
        share = self.share
        pieces = sharding.by_records(spans, share, this.worker, this.workers, rotation=key)
        return pieces, sharding.left_over(spans, share, this.worker, rotation=key)

    def _route(self, this: Pass) -> Route:
        (pieces, spares), share = self._pieces(this), self.share
        repeats = self.skips and share.must_keep_step
        quota = None
        if repeats or (self.skips and spares):
            quota = sum((piece.stop or 0) - piece.start for piece in pieces)
        interleave = max(1, min(self.interleave, len(pieces)))
        if self.shuffle:
            key = order.hash64(
                "records", self.seed, this.epoch, this.repeat, this.worker, this.workers, share.rank
            )
            pieces = [pieces[i] for i in order.shuffled(len(pieces), key)]
            # At its peak, memory holds the window being drained, the one before, and the next.
            records, size = self.buffer_size, -(-self.buffer_bytes // 3)
        else:
            key = None
            records = -(-(self.batch_size or BLOCK_RECORDS) // interleave) * interleave
            size = sys.maxsize if self.batch_size else BLOCK_BYTES * interleave
        if repeats:  # Its own records again or, if none is sound, anyone's.
            spares = pieces + [Piece(*span) for span in self.selection.spans]
        spares = [] if quota is None else spares
        return Route(pieces, interleave, records, size, key, quota, spares, repeats)
