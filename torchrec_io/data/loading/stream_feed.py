"""A `TFRecordStream` as a feed."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...codec import memory
from ...codec.framing import Check
from ...codec.interface import Allocate, Array
from ...features.seeds import Seeds, hashed, lazy_seeds, seeds_at
from ...features.spec import Spec
from ...plan import order
from ...plan.sharding import Share, StreamOptions, route
from ...plan.shuffle_buffer import BLOCK_RECORDS, Mark, Route, ShuffleBuffer
from ...plan.state import Pass
from ...records.cursor import Shards
from ...records.index.find import Indexer
from ...records.index.format import Index
from ...records.records import Records
from ...storage.threads import Executor, Prefetch
from .. import bad_samples
from ..base import TFRecords
from ..batch.samples import Samples, Transform, decoded
from .filtering import Filter, job_of_kept
from .job import BlockPlan, Feed, Job, Parts, Plan, Read

_STAND_INS, _STAND_IN_BYTES = 256, 1 << 24
_DECODED_BLOCK_BYTES = 1 << 23
_MIN_BLOCK_RECORDS = 64
_UNKNOWN_BYTES = 1 << 18  # What an image or a tensor of no stated shape is taken to decode to.


@dataclass
class StreamFeed(Feed):
    """Gives each worker of each rank its route through the shards, and decodes what it reads."""

    options: StreamOptions
    indexer: Indexer
    verify: bool
    filter: Transform | None
    stream: TFRecords
    """Has the specs, and the `transform`, which the user may replace at any time."""
    indexes: dict[bool, list[Index] | None] = field(default_factory=dict)
    """The indexes found so far, by whether the cache's were allowed. Copies of a feed share it."""

    def __post_init__(self) -> None:
        self.selection = self.stream._selection

    @property
    def share(self) -> Share:
        share = self.batching.share()  # With a filter, counts do not tell where batches end.
        return share if self.filter is None else share._replace(drop_last=False)

    def length(self, workers: int) -> int:
        if self.filter is not None:
            raise TypeError("A stream with a filter has no length.")
        if (counts := self._known_counts()) is None:
            raise TypeError(
                "This stream's length is not known without reading it. Run build_index on its "
                "files first."
            )
        return self.share.steps(sum(b - a for _, a, b in self.selection.closed_spans(counts)))

    def counts(self, workers: int) -> list[int] | None:
        """Return the shards' counts if records are to be split by them, and None to split files."""
        if self.share.world_size == 1:
            return self._known_counts() if self.batch_size and workers > 1 else None
        if self.selection.counts is None and not self._found_indexes():
            self.indexes[True] = self.indexer.ensure()
        return self._known_counts()

    def _known_counts(self) -> list[int] | None:
        if self.selection.counts is not None:
            return self.selection.counts
        if not (indexes := self._found_indexes()):
            cached = self._may_use_cache()
            indexes = self.indexes[cached] = self.indexer.find(cached=cached)
        return [index.header.records for index in indexes] if indexes else None

    def _may_use_cache(self) -> bool:
        # Counts change how one rank's workers split batches, which the cache must never decide.
        return self.batch_size is None or self.share.world_size > 1

    def _found_indexes(self) -> list[Index] | None:
        return self.indexes.get(False) or self.indexes.get(self._may_use_cache())

    def layout(self, workers: int) -> dict[str, Any]:
        shards, spans, _ = self.selection
        files = [(shard.location.basename, shard.size) for shard in shards]
        return {
            "data": f"{order.hash64(files, list(map(tuple, spans))):016x}",
            **self.share._asdict(),
            "batch_size": self.batch_size,
            "workers": workers,
            "indexed": self.counts(workers) is not None,
            **self.options._asdict(),
            **({} if self.filter is None else {"filter": True}),
        }

    def on_this_rank(self, passes: list[Pass], turn: int, positions: list[Any]) -> Any:
        if self.filter is not None or (self.options.skips and not self.stays_in_step()):
            raise ValueError(
                "This state is another rank's. Each rank of this stream leaves out samples of its "
                "own and makes up for none, so it says nothing of the others. Load each rank's own "
                'state, or read the stream through Mixture([stream], [1], stop="never").'
            )
        return super().on_this_rank(passes, turn, positions)

    def as_counts(self, position: Any) -> Any:
        mark, handed_out = position
        records, size = Mark(*mark).records_read + handed_out, self.batch_size or 1
        return Mark(), -(-records // size) * size  # Round up a short last batch.

    def stays_in_step(self) -> bool:
        return self.filter is None and super().stays_in_step()

    def plan(self, this: Pass, position: Any, executor: Executor) -> Plan:
        options, batching, share = self.options, self.batching, self.share.shifted(this)
        if self.filter is not None and share.must_keep_step and not this.is_endless:
            raise ValueError(
                "With filter=, ranks would take different numbers of steps, and training would "
                'hang. Read the stream through Mixture([stream], [1], stop="never"), or pass '
                'balance="none" if the ranks need not stay in step.'
            )
        own = route(options, self.selection, self.counts(this.workers), share, this, batching.size)
        buffer = self._open(own, position, executor)
        seed = order.hash64("samples", options.seed, this.epoch, this.repeat, this.salt)
        transform, skips = self.stream.transform, options.skips
        skips_values = skips and any(spec._is_encoded for spec in self.stream._specs)
        if self.filter is not None or (skips_values and not share.must_keep_step):
            job_of = partial(_job_of, partial(self._read, None), seed)
            chooser = Filter(job_of, executor, skips, self.filter, transform)
            kept = chooser.kept(buffer.blocks(self._block_size(), is_batch=False))
            return BlockPlan(kept, batching, job_of_kept)
        read = partial(self._read, transform)
        if skips_values:
            stand_ins = Prefetch(partial(self._stand_ins, own), Executor())
            read = partial(_read_in_step, read, stand_ins)
        blocks = buffer.blocks(batching.size or self._block_size(), is_batch=bool(batching.size))
        return BlockPlan(blocks, batching, partial(_job_of, read, seed))

    def _open(self, route: Route, position: Any, executor: Executor) -> ShuffleBuffer:
        indexes, limit = self._found_indexes(), self.indexer.limit
        shards = Shards(self.selection, indexes, limit, self.options.skips, self.verify)
        return ShuffleBuffer(shards, route, position, executor)

    def _block_size(self) -> int:
        """Bound a block by the bytes that it holds once decoded, and by the size of a batch."""
        size = sum(_decoded_bytes(spec) for spec in self.stream._specs if spec._is_encoded)
        most = min(BLOCK_RECORDS, _DECODED_BLOCK_BYTES // max(size, 1) or 1)
        return min(most, max(self.batch_size or most, _MIN_BLOCK_RECORDS))

    def _stand_ins(self, own: Route) -> Records:
        """Return a worker's first window of records, to repeat in place of ones that are bad."""
        first = Route(own.spares, 1, _STAND_INS, _STAND_IN_BYTES, None, None, [], repeats=False)
        window, _, _ = next(self._open(first, None, Executor()).blocks(_STAND_INS, is_batch=True))
        return window

    def _read(
        self, transform: Transform | None, records: Records, seeds: Seeds, allocate: Allocate
    ) -> Samples:
        if self.verify and not self.options.skips:  # A skipping cursor has checked them.
            records.pending = Check.PAYLOADS
        decode = self.stream._decoder.decode
        return decoded(decode, records, seeds, allocate, transform, self.batch_size is None)


def _read_in_step(
    read: Read, spares: Prefetch[Records], records: Records, seeds: Seeds, allocate: Allocate
) -> Samples:
    """Read records, and repeat a sound one for each bad one. The bad one's seed decides which."""

    def read_rows(rows: Array, stand_in: int) -> Samples:
        if not stand_in:
            return read(records[rows], seeds_at(seeds, rows), allocate)
        others = spares.result()
        ranking = order.shuffled(len(others), int(seeds()[rows[0]]))
        other = ranking[[(stand_in - 1) % len(others)]]
        return read(others[other], seeds_at(seeds, rows), memory.empty)

    return bad_samples.replacing(read_rows, len(records), "Skipped", allocate)


def _decoded_bytes(spec: Spec) -> int:
    shape: Any = None if spec._is_sequence else spec._shape
    return _UNKNOWN_BYTES if shape is None or None in shape else int(math.prod(shape))


def _job_of(read: Read, seed: int, parts: Parts) -> Job:
    records = Records.join([window[rows] for window, rows in parts])
    # Seeds outlive their job, so they must not keep its buffer from being reused while it is hot.
    files, numbers = records.files, records.numbers
    return Job(read, records, lazy_seeds(lambda: hashed(files << 40 | numbers, seed)))
